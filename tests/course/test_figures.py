import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from companion import course
from companion.course.bridge import Remembered
from companion.course.figures import picture
from companion.errors import CompanionError


def line(slope=1):
    fig, ax = course.figure()
    ax.plot([0, 1], [0, slope], marker="o")
    ax.set(xlabel="<x>", ylim=(0, 3))
    return fig


def test_a_figure_is_light_svg_with_alt_text_and_the_pages_ink():
    html = picture([line()], 'A "rising" line').html
    root = ElementTree.fromstring(html.replace("xlink:", ""))
    assert (root.get("role"), root.get("aria-label")) == ("img", 'A "rising" line')
    assert "<x>" in root.itertext()
    assert "currentColor" in html and course.COLORS["ink"] not in html and "<style" not in html
    assert set(re.findall(r'(?:url\(|href=")#([\w-]+)', html)) <= set(
        re.findall(' id="(.+?)"', html)
    )
    assert len(html) < 10_000


def test_alt_text_is_required():
    with pytest.raises(CompanionError, match="alt text"):
        course.show(line(), alt=" ")
    with pytest.raises(CompanionError, match="alt text"):
        course.slider(line, alt="", slope=[1, 2])


def test_a_heatmap_takes_any_tensor_and_any_token():
    fig, ax = course.figure()
    values = torch.tensor([[0.5, -torch.inf], [-1, 0]], requires_grad=True).bfloat16()
    course.heatmap(ax, values, ["$_$", "龘"], ["a", "b"], numbers=".1f")
    html = picture([fig], "A matrix").html
    assert all(f">{text}<" in html for text in ["0.5", "−∞", "−1.0", "$_$", "龘"])


def test_chips_show_what_is_invisible_and_escape_the_rest():
    chips = course.token_chips([" a\n", b"\xe4\xbd", "<s>"], labels=[1, 2, 3])
    assert chips.text == r"[·a↵]1 [\xe4\xbd]2 [<s>]3"
    assert "<s>" not in chips.html


def two_controls():
    return course.slider(
        lambda heat, top_p: f"{heat} and {top_p}",
        alt="Two numbers",
        heat=[1, 2, 3],
        top_p=[0.5, 0.9],
        start={"heat": 2},
    )


def test_a_slider_starts_where_it_is_told_and_redraws_for_both_controls():
    slider = two_controls()
    assert repr(slider) == "Slider: Two numbers\n2 and 0.5"
    assert slider.static().count('type="range" min') == 2
    assert "3 and 0.9" in slider.redraw([2, 1])


def test_typed_text_stays_text_in_figures_chips_and_errors():
    def draw(text):
        fig, ax = course.figure()
        ax.set_title(text)
        return [fig, course.token_chips([text]), text, f"{float(text[-1])}"]

    slider = course.slider(draw, alt="A text", text='"><script>1')
    assert "<script" not in slider.static()
    for typed in ['"><script>2', "</svg><img src=x onerror=alert(1)>3"]:
        assert not re.search("<script|<img", slider.redraw([typed]))
        assert f"{typed[-1]}.0" in slider.redraw([typed])
    assert "ValueError: could not convert string to float: &#x27;&lt;" in slider.redraw(["<"])


NOTEBOOK = """
import torch
words, step, end = ["a"], 1, "!"
class Counter:
    def count(self): return step
counter = Counter()
@torch.no_grad()
def size(): return len(words) + sum(counter.count() for _ in "x")
def mark(text): return text + end
draw = lambda: mark(str(size()))
"""


@pytest.mark.parametrize(
    ("later", "picture"),
    [
        ("words = 'abc'; step = 5; del end", "2!"),
        ("words.append('b')", "2!"),
        ("size = 7\ndef mark(row, column): pass", "2!"),
        ("end = '?'\ndef mark(text): return end + text", "!2"),
    ],
)
def test_draw_keeps_its_data_from_later_cells_and_follows_an_edited_function(later, picture):
    notebook = {}
    exec(NOTEBOOK, notebook)
    variables = Remembered(notebook["draw"], notebook)
    exec(later, notebook)
    before = dict(notebook)
    with variables.restored():
        assert notebook["draw"]() == picture
    assert notebook == before


def test_moving_a_slider_leaves_the_lessons_random_numbers_alone():
    slider = course.slider(lambda n: f"{torch.rand(n)} {random.random()}", alt="Noise", n=[1, 2])
    ours, torchs = random.getstate(), torch.get_rng_state()
    assert "tensor" in slider.redraw([1])
    assert random.getstate() == ours and torch.equal(torch.get_rng_state(), torchs)


@pytest.mark.parametrize(
    ("draw", "options", "phrase"),
    [
        (lambda n: "", {"n": range(1000)}, "this has 1000"),
        (lambda n: "", {"n": [1, 2], "start": {"n": 3}}, "no such stop"),
        (lambda text: "", {"text": "a\nb"}, "one line"),
        (lambda n: None, {"n": [1, 2]}, "not NoneType"),
        (lambda n: "x" * 600_000, {"n": [1, 2]}, "kB"),
    ],
)
def test_a_bad_slider_is_refused(draw, options, phrase):
    with pytest.raises(CompanionError, match=phrase):
        course.slider(draw, alt="Something", **options)


def test_the_package_imports_nothing_heavy_and_has_all_its_names():
    code = (
        "import sys; from companion import course\n"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)\n"
        "for name in course.__all__: getattr(course, name)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
