"""Every lesson draws its mechanism, and every label can be read."""

from pathlib import Path

import pytest

from companion import course
from companion.course.book import lesson
from companion.errors import CompanionError
from tools.browser import chromium
from tools.diagrams import drawn, lay_out

LESSONS = sorted(Path(__file__).parents[2].glob("notebooks/*/*.ipynb"))


def notebook_of(source):
    from nbformat import v4

    return v4.new_notebook(cells=[v4.new_code_cell(source, metadata={"tags": ["diagram"]})])


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_a_diagram_of_its_own(path):
    cells = [cell for cell in lesson.read(path).cells if lesson.tagged(cell, "diagram")]
    assert any("course.Diagram(" in cell.source for cell in cells)
    assert all(lesson.tagged(cell, "remove-input") for cell in cells)
    assert all(cell.metadata["jupyter"]["source_hidden"] for cell in cells)


@pytest.mark.parametrize("path", [p for p in LESSONS if p.parent.name == "2-build"], ids=str)
def test_a_lesson_of_part_2_opens_with_its_place_in_the_model(path):
    _setup, first, *_ = lesson.code_cells(lesson.read(path))
    assert "course.whole_model(" in first.source and lesson.tagged(first, "diagram")


def test_words_stay_words():
    [picture] = drawn(
        notebook_of("d = course.Diagram(40); d.box(99, 20, '<b>x_{<i>}'); d.show(alt='\"<u>')")
    )
    assert not any(tag in picture.html for tag in ("<b>", "<i>", "<u>"))


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(CompanionError, match="attention"):
        course.whole_model("atention")


@pytest.mark.browser
def test_no_label_is_cut_off_or_covered_on_a_phone():
    crowded = (
        "d = course.Diagram(60); d.box(60, 20, 'Much too long for this', w=40); "
        "d.text(60, 20, 'again'); d.text(315, 50, 'over the edge'); d.show(alt='A mess.')"
    )
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        planted = lay_out(page, drawn(notebook_of(crowded)))
        faults = {path.stem: lay_out(page, drawn(lesson.read(path))) for path in LESSONS}
    kinds = {fault.partition(":")[0] for fault in planted}
    assert kinds == {"Cut off", "Too large for its box", "On top of each other"}
    assert {name: found for name, found in faults.items() if found} == {}
