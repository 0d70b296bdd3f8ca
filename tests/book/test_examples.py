"""Each command has an example in the reference, and the example runs."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig

import pytest

from companion.course import lessons
from tests.book.sample import COURSE
from tools import reference, surface

EXAMPLES = reference.examples()


def in_a_shell(lines, folder):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["bash", "-e", "-o", "pipefail", "-c", lines]
    subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder in which the example of `train` has run."""
    if not shutil.which("bash"):
        pytest.skip("the examples are written for bash")
    folder = tmp_path_factory.mktemp("examples")
    in_a_shell(EXAMPLES["train"], folder)
    return folder


@pytest.mark.parametrize("words", surface.commands())
def test_each_command_has_an_example_on_the_page(words):
    name = words.removeprefix("companion ")
    assert name in EXAMPLES, f"Add an example of `{words}` to {reference.EXAMPLES.name}."
    assert re.search(rf"(?m)(^|\| ){words}\b", EXAMPLES[name])
    assert f"```bash\n{EXAMPLES[name]}```" in reference.fill("<!-- commands -->")


def test_the_page_starts_with_the_run_that_the_examples_need():
    assert EXAMPLES["train"] in (COURSE.root / "book" / "commands.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "train"])
def test_an_example_runs(name, trained, tmp_path, cli, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # `lessons fetch` would download 2 GB, so it is given a model that is here already.
    monkeypatch.setattr(lessons, "MODELS", ["runs/tiny/model"])
    for line in EXAMPLES[name].splitlines():
        if re.fullmatch(r'companion [\w ,.:/="-]+', line):  # this process has loaded PyTorch
            outcome = cli(*shlex.split(line)[1:])
            assert outcome.code == 0, outcome
        else:
            in_a_shell(line, tmp_path)
