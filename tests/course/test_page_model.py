"""The JavaScript Llama, in an exported file in real browsers, against PyTorch and `tokenizers`."""

import json
import queue
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import torch

from companion.course.page import FOLDER
from companion.course.page.exporting import export_html
from companion.files import read_json, write_json
from companion.inference import Sampling, generate, load
from companion.inference.sampling import keep_top_k, keep_top_p
from companion.model import load_model
from companion.tokenizer import load_tokenizer, train_tokenizer
from tests.course.page import ask, awkward_strings, chromium_or_skip, opened, save
from tests.helpers import exchange, fine_tune, story_texts, wait_until

pytestmark = pytest.mark.browser

# Each kind of tokenizer is tried with another shape of model.
SHAPES = {
    "bpe": {"max_seq_len": 256},
    "char": {"tie_embeddings": False, "n_kv_heads": 1, "rope_theta": 5e5, "vocab_size": 640},
    "sentencepiece": {"n_kv_heads": 4, "head_dim": 20, "n_layers": 3, "norm_eps": 0.01},
}
STRINGS = awkward_strings(1000)
GREEDY = {"temperature": 0}
PROBE = """async ([strings, prompts]) => {
    const { model } = document.querySelector(".live-card");
    const found = { ids: [], merged: [], logits: [] };
    for (const text of strings) {
        const { ids, steps } = await model.ask("tokens", { text });
        found.ids.push(ids);
        found.merged.push(steps.at(-1).ids);
    }
    for (const text of prompts) found.logits.push([...(await model.ask("next", { text })).logits]);
    return JSON.stringify(found);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium_or_skip() as browser:
        yield browser


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each kind, a model's folder with its page in it."""
    texts = story_texts(50) + awkward_strings(300, seed=1)  # so that their bytes get merges
    made = {}
    for kind, shape in SHAPES.items():
        made[kind] = save(tmp_path_factory.mktemp(kind), train_tokenizer(texts, 600, kind), **shape)
        export_html(made[kind], made[kind] / "page.html")
    return made


def prompts_for(folder):
    """Texts up to the whole context. Some go on from the one before, and so use its cache."""
    model, tokenizer = load(folder, "cpu")
    ids = tokenizer.encode(" ".join(story_texts(4)))[: model.config.max_seq_len]
    texts = ["", *(tokenizer.decode(ids[:end]) for end in (1, 9, len(ids), 20)), *STRINGS[:30]]
    return [text for text in texts if len(tokenizer.encode(text)) <= len(ids)]


@torch.no_grad()
def assert_same(folder, strings, found):
    model, tokenizer, found = load_model(folder), load_tokenizer(folder), json.loads(found)
    assert found["ids"] == found["merged"] == tokenizer.encode_batch(strings)
    for text, logits in zip(prompts_for(folder), found["logits"], strict=True):
        ids = torch.tensor([tokenizer.encode(text) or [tokenizer.eos_id]])
        expected = model(ids)[0, -1, : tokenizer.vocab_size]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", SHAPES)
def test_ids_and_logits_in_chromium(browser, folders, kind):
    with opened(browser, folders[kind] / "page.html") as page:
        found = page.evaluate(PROBE, [STRINGS, prompts_for(folders[kind])])
    assert_same(folders[kind], STRINGS, found)


def test_ids_and_logits_in_firefox(folders, tmp_path):
    """Playwright cannot drive a stock Firefox, so the page posts what it finds, in a form."""
    firefox = shutil.which("firefox-esr") or shutil.which("firefox") or pytest.skip("no Firefox")
    posted = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/found":
                posted.put(parse_qs(body.decode())["found"][0])
            self.send_response(204)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # It is also Firefox's proxy, so that nothing that Firefox itself asks for leaves loopback.
    settings = {"network.proxy.type": 1, "network.dns.disabled": True}
    for scheme in ("http", "ssl"):
        settings[f"network.proxy.{scheme}"] = "127.0.0.1"
        settings[f"network.proxy.{scheme}_port"] = server.server_port
    lines = (f"user_pref({json.dumps(key)}, {json.dumps(v)});\n" for key, v in settings.items())
    (tmp_path / "user.js").write_text("".join(lines))

    given = json.dumps([STRINGS, prompts_for(folders["bpe"])]).replace("<", "\\u003c")
    driver = f"""<form method="post" action="http://127.0.0.1:{server.server_port}/found">
        <input name="found"></form><script type="module">
        while (!document.querySelector(".live-card[aria-busy=false]"))
            await new Promise((resume) => setTimeout(resume, 50));
        document.forms[0].found.value = await ({PROBE})({given}).catch(String);
        document.forms[0].submit();</script>"""
    file = tmp_path / "page.html"
    file.write_bytes((folders["bpe"] / "page.html").read_bytes() + driver.encode())
    command = [firefox, "--headless", "--no-remote", "--profile", tmp_path, file.as_uri()]
    with server, subprocess.Popen(command) as process:
        try:
            wait_until(lambda: posted.qsize() or process.poll() is not None)
        finally:
            process.terminate()
            server.shutdown()
    assert_same(folders["bpe"], STRINGS, posted.get_nowait())


def test_a_lora_checkpoint_is_merged(browser, folders, text_file, tmp_path):
    settings = ["lora.rank=4", "lr=0.03", "save_every=6"]
    fine_tune(tmp_path / "run", folders["bpe"], text_file, *settings, recipe="tiny")
    adapter = tmp_path / "run" / "adapter"
    export_html(adapter, tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html") as page:
        found = page.evaluate(PROBE, [[], prompts_for(tmp_path / "run")])
    assert_same(tmp_path / "run", [], found)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(folders["bpe"], [], found)


@pytest.mark.parametrize("kind", SHAPES)
def test_greedy_text_and_chat_are_those_of_generate(browser, folders, kind):
    model, tokenizer = load(folders[kind], "cpu")
    turns = [*exchange("<|end|><|assistant|>", " 你好"), {"role": "user", "content": "Hi\n"}]
    with opened(browser, folders[kind] / "page.html") as page:
        written = ask(page, "write", text="Mia", sampling=GREEDY)
        answer = ask(page, "chat", turns=turns, sampling=GREEDY)
        after_many = ask(page, "chat", turns=turns[:2] * 30 + turns, sampling=GREEDY)
        after_a_space = ask(page, "write", text="Mia ", sampling=GREEDY)
    assert written["text"] == generate(model, tokenizer, "Mia", Sampling(**GREEDY)).text
    assert answer["prompt"] == tokenizer.encode_chat(turns, add_generation_prompt=True)[0]
    assert answer["text"] == generate(model, tokenizer, turns, Sampling(**GREEDY)).text
    assert after_many["forgotten"] > 0
    assert after_many["prompt"][-len(answer["prompt"]) :] == answer["prompt"]
    assert after_a_space["prompt"] == tokenizer.encode("Mia")


def test_the_models_own_penalty_and_stop_text_apply(browser, folders, tmp_path):
    folder = shutil.copytree(folders["bpe"], tmp_path / "model")
    file, texts = folder / "generation_config.json", []
    for own in [{}, {"repetition_penalty": 1.5}, {"stop_strings": ["ed"]}]:
        write_json(file, read_json(file) | own)
        texts.append(generate(*load(folder, "cpu"), "Mia", Sampling(**GREEDY)).text)
        export_html(folder, tmp_path / f"{len(texts)}.html")
        with opened(browser, tmp_path / f"{len(texts)}.html") as page:
            assert ask(page, "write", text="Mia", sampling=GREEDY)["text"] == texts[-1]
    assert len(set(texts)) == 3


def test_sampling_follows_the_packages_rules(browser):
    logits = (3 * torch.randn(50)).round().double()  # with ties
    distinct = logits + torch.rand(50) / 2
    cases = [(logits, 1.0, k, 1.0) for k in (0, 1, 5, 12, 99)]
    cases += [(distinct, t, k, p) for t in (0.3, 1.7) for k in (0, 7) for p in (0.05, 0.6, 0.95)]
    with browser.new_page() as page:
        page.add_script_tag(path=FOLDER / "sampling.js")
        for scores, temperature, k, p in cases:
            expected = keep_top_k(scores / temperature, k or 50)
            expected = (keep_top_p(expected, p) if p < 1 else expected).softmax(-1)
            given = [scores.tolist(), {"temperature": temperature, "top_k": k, "top_p": p}]
            found = page.evaluate("given => [...softmax(filtered(...given))]", given)
            assert found == pytest.approx(expected.tolist())
        # Evenly spread "random" numbers must fall on each token as often as its probability says.
        drawn = page.evaluate(
            """logits => Array.from({ length: 1000 }, (_, i) => {
                Math.random = () => (i + 0.5) / 1000;
                return choose(logits, { temperature: 1 });
            })""",
            distinct.tolist(),
        )
    shares = torch.tensor(drawn).bincount(minlength=50) / 1000
    assert shares.tolist() == pytest.approx(distinct.softmax(-1).tolist(), abs=0.0011)
