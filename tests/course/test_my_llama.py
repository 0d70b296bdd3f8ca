"""A passing answer is kept in my_llama.py, and the reader's own edits are left alone."""

import json
import linecache
import subprocess
import sys

import pytest
import torch

from companion import course
from companion.course import checking
from companion.course.mine import showing
from companion.course.mine.keeping import PARTS, TEMPLATE, owners, sections
from companion.errors import CompanionError
from companion.model import Llama, LlamaConfig
from tests.helpers import assert_close

CONFIG = LlamaConfig(vocab_size=97, dim=48, n_layers=2, n_heads=4, n_kv_heads=2)
IMPORTS = "import torch\nimport torch as th\nfrom torch import nn\nfrom companion import course\n"
NORM = """
POWER = 2

def mean_square(x):
    return (x**POWER).mean(-1, keepdim=True)

class MyRMSNorm(nn.Module):
    def __init__(self, dim, eps):
        super(MyRMSNorm, self).__init__()
        self.eps, self.weight = eps, nn.Parameter(th.ones(dim))

    def forward(self, x):  # my own words
        return self.weight * (x.float() / (mean_square(x.float()) + self.eps).sqrt()).to(x.dtype)

Norm = course.check("rmsnorm.layer", MyRMSNorm)
"""
SILU = 'my_silu = lambda x: x * th.sigmoid(x)\nsilu = course.check("swiglu.silu", my_silu)\n'


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("COMPANION_WORK")
    (tmp_path / "2-build").mkdir()
    monkeypatch.chdir(tmp_path / "2-build")
    return tmp_path / "my_llama.py"


@pytest.fixture
def cell(file, monkeypatch):
    """Runs source as a notebook's cell does, and returns the last card that it showed."""
    cards, variables = [], {"__name__": "__main__"}
    for module in (checking, showing):
        monkeypatch.setattr(module, "publish", lambda card, *_: cards.append(card.text))

    def run(source):
        name, source = f"<cell {len(cards)} {id(cards)}>", IMPORTS + source
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), variables)
        return cards[-1]

    return run


def test_with_no_answers_nothing_is_written_and_the_model_is_ours(cell, file):
    assert "Not attempted" in cell('course.check("swiglu.silu", None)')
    assert "Yours" not in cell("course.my_llama()")
    assert [path.name for path in file.parent.iterdir()] == ["2-build"]
    torch.manual_seed(0)
    theirs = course.my_llama().new(CONFIG)
    torch.manual_seed(0)
    tokens = torch.arange(40).view(2, 20)
    assert_close(theirs(tokens), Llama(CONFIG)(tokens), 1e-5)
    assert theirs.verdict.is_llama and theirs.bfloat16()(tokens).dtype == torch.bfloat16


def test_an_answer_is_kept_with_its_helpers_and_runs_inside_the_other_parts(cell, file):
    assert "Kept as `RMSNorm`" in cell(NORM)
    assert "Kept as `silu`" in cell(SILU)
    assert "Yours: `RMSNorm`, `silu`." in cell("course.my_llama()")
    assert "# my own words" in file.read_text() and "MyRMSNorm" not in file.read_text()
    alone = (
        "import sys, types; sys.modules['companion'] = None; import my_llama, torch\n"
        f"model = my_llama.Llama(types.SimpleNamespace(**{vars(CONFIG)}))\n"
        "my_llama.mean_square = None\n"
        "model(torch.tensor([[1]]))"
    )
    done = subprocess.run([sys.executable, "-c", alone], cwd=file.parent, capture_output=True)
    assert b"mean_square(x.float())" in done.stderr


def test_an_edited_part_is_never_overwritten_and_other_edits_survive(cell, file):
    cell(NORM)
    edited = file.read_text().replace("POWER = 2", "POWER = 2.0") + "\n# a note of mine\n"
    file.write_text(edited)
    assert "You have edited `RMSNorm`" in cell(NORM) and file.read_text() == edited
    cell(SILU)
    assert sections(file.read_text())["RMSNorm"] == sections(edited)["RMSNorm"]
    assert file.read_text().endswith("# a note of mine\n")

    file.write_text(file.read_text().replace(sections(edited)["RMSNorm"], ""))
    assert "Kept as" in cell(NORM) and owners(file.parent)["RMSNorm"] == "yours"


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: text + "def broken(:\n", "raises SyntaxError"),
        (lambda text: text.replace("# ---- silu", "# silu"), "has no line that starts"),
        (lambda text: "x = 1\n", "has no line that starts"),
    ],
)
def test_a_file_that_cannot_take_the_answer_is_left_as_it_is(cell, file, spoil, said):
    file.write_text(before := spoil(TEMPLATE.read_text()))
    card = cell(SILU)
    assert "Passed" in card and said in card and file.read_text() == before


def test_a_file_saved_on_windows_is_not_taken_for_an_edit(cell, file):
    cell(NORM)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert owners(file.parent)["RMSNorm"] == "yours" and "Kept as" in cell(SILU)


def test_a_worse_attempt_takes_nothing_away(cell, file, cli):
    cell(SILU)
    before = file.read_text()
    assert "Not yet" in cell('course.check("swiglu.silu", lambda x: x)')
    report = json.loads(cli("progress", file.parent, "--json").out)
    assert file.read_text() == before and report["model"]["silu"] == "yours"
    assert report["next"]["exercise"] == "swiglu.layer"
    assert f"1 of its {len(PARTS)} parts are yours" in course.progress().text
    assert "Next: swiglu.layer" in cli("progress").out


def test_an_answer_that_needs_a_tensor_from_another_cell_is_told_so(cell, file):
    card = cell("ONE = torch.tensor(1.0)\n" + SILU.replace("x * th", "ONE * x * th"))
    assert "Passed" in card and "it reads `ONE`" in card and not file.exists()


def test_two_helpers_of_one_name_stay_apart(cell, file):
    cell(NORM)
    helper = "def mean_square(x):\n    return th.sigmoid(x)\n"
    assert "Kept as" in cell(helper + SILU.replace("th.sigmoid", "mean_square"))
    mine, x = course.my_llama(), torch.randn(1, 2, 3)
    assert_close(mine.RMSNorm(3, 0)(x), x / x.square().mean(-1, keepdim=True).sqrt(), 1e-5)
    assert_close(mine.silu(x), x * x.sigmoid(), 1e-6)


def test_two_imports_of_one_name_stay_apart(cell, file):
    scores = "lambda q, k: q @ k.mT / sqrt(q.shape[-1])"
    cell(f'from math import sqrt\nmine = {scores}\ncourse.check("attention.scores", mine)')
    by_roots = SILU.replace("th.sigmoid(x)", "sqrt(th.sigmoid(x)) ** 2")
    assert "Kept as" in cell(f"from torch import sqrt\n{by_roots}")
    mine, x = course.my_llama(), torch.randn(1, 2, 3, 4)
    assert_close(mine.attention_scores(x, x), x @ x.mT / 2, 1e-6)
    assert_close(mine.silu(x), x * x.sigmoid(), 1e-6)


def test_a_variable_may_have_the_name_of_the_part_that_made_it(cell):
    card = cell("""
my_scores = lambda q, k: q @ k.mT / q.shape[-1] ** 0.5
course.check("attention.scores", my_scores)

def my_attend(q, k, v):
    attention_scores = my_scores(q, k)
    return (attention_scores + th.full_like(attention_scores, -th.inf).triu(1)).softmax(-1) @ v

course.check("attention.attend", my_attend)
""")
    assert "Kept as `causal_attention`" in card


def test_a_layer_that_uses_the_courses_version_of_a_smaller_part_is_the_readers(cell):
    own = "(x.float() / (mean_square(x.float()) + self.eps).sqrt()).to(x.dtype)"
    skipped = 'normalize = course.check("rmsnorm.normalize", None)\n'
    assert "Kept as `RMSNorm`" in cell(skipped + NORM.replace(own, "normalize(x, self.eps)"))


@pytest.mark.parametrize(
    "source",
    [
        'rms = course.check("rmsnorm.size", None)\n'
        'def my_rms(x): return rms(x)\ncourse.check("rmsnorm.size", my_rms)',
        "from companion.model.llama import RMSNorm\n"
        'class Mine(RMSNorm): pass\ncourse.check("rmsnorm.layer", Mine)',
        'class Mine(course.my_llama().RMSNorm): pass\ncourse.check("rmsnorm.layer", Mine)',
    ],
)
def test_an_answer_that_only_calls_ours_is_told_so_and_not_kept(cell, file, source):
    card = cell(source)
    assert "Not attempted" in card and "running the course's own version" in card
    assert not file.exists()


def test_an_unfinished_helper_is_named(cell):
    stub = NORM.replace("return (x**POWER).mean(-1, keepdim=True)", "raise NotImplementedError")
    card = cell(stub)
    assert "Not yet" in card and "calls `mean_square`, which is not finished: its line 9" in card


def test_a_broken_file_is_named(file):
    file.write_text("import absent_library")
    with pytest.raises(CompanionError, match=r"my_llama\.py raises ModuleNotFoundError"):
        course.my_llama()
