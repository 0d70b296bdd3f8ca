"""The manual's commands start real servers, on loopback, whose greedy reply is ours."""

import re
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from companion.inference import Sampling, generate, load
from tests.helpers import exchange, free_port, train, write_jsonl
from tests.inference.llama_cpp import program, serving

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "book" / "using.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
ANSWER = "Mia has ½ a drum."
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "LLAMA_OFFLINE": "1"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has two answers, so it gives the right one only if it is given the right prompt."""
    folder = tmp_path_factory.mktemp("serving")
    rows = [{"messages": exchange("Hello", ANSWER)}, {"messages": exchange("Bye", "So long!")}] * 8
    data = write_jsonl(folder / "chats.jsonl", rows)
    train(folder / "run", data, "objective=sft", "steps=80", "lr=0.01", "seq_len=64")
    return folder / "run"


@pytest.fixture
def started(run, cli, tmp_path, monkeypatch):
    """Follow the page's block for a server, with only the run and the port changed."""

    @contextmanager
    def start(server):
        [block] = [block for block in BLOCKS if f"\n{server} " in block]
        port = free_port()
        *_, export, serve = map(shlex.split, block.replace("8000", str(port)).splitlines())
        assert cli(*(run if word == "runs/tiny-sft" else word for word in export[1:])).code == 0
        beside_python = Path(sys.executable).with_name(server)
        serve[0] = program(beside_python if server == "transformers" else server)
        with serving(serve, port, "/health", tmp_path / "server.log", **OFFLINE):
            yield port

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return start


@pytest.mark.parametrize("server", ["llama-server", "transformers"])
def test_the_pages_client_gets_our_greedy_reply(server, started, run, capsys):
    pytest.importorskip("openai")
    [client] = [block for block in BLOCKS if "from openai" in block]
    model, tokenizer = load(run, "cpu")
    with started(server) as port:
        for question, answer in (("Hello", ANSWER), ("Bye", "So long!")):
            exec(client.replace("8000", str(port)).replace("Hello", question), {})
            ours = generate(model, tokenizer, exchange(question, "")[:1], Sampling(temperature=0))
            assert capsys.readouterr().out == f"{ours.text}\n" == f"{answer}\n"


@pytest.mark.browser
def test_llama_servers_own_page_chats(started):
    from tools.browser import chromium

    with started("llama-server") as port, chromium() as browser:
        page, address = browser.new_page(), f"http://127.0.0.1:{port}/"
        page.set_default_timeout(0)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        page.locator("textarea").fill("Hello")
        page.get_by_role("button", name="Send").click()
        page.get_by_text(ANSWER).wait_for()  # it arrives a token at a time
        assert "So long" not in page.inner_text("body")
