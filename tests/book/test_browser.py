"""The built book in real Chromium, and proof that the audit sees each fault it looks for."""

import pytest

from tests.book.sample import COURSE, code, course, notebook, prose, solution
from tools import audit, browser, preview
from tools.execute import refresh
from tools.outputs import Outputs
from tools.render import render
from tools.server import serving

pytestmark = pytest.mark.browser

DOT = '<svg aria-label="A dot" height="40"><circle cx="20" cy="20" r="15" fill="teal"/></svg>'
LABELLED = (
    '<div><svg aria-label="A label" viewBox="0 0 400 40" width="530" style="max-width: 100%">'
    '<text y="20" font-size="9">Tiny</text></svg></div>'
)
FULL_LINE = f"words = '{'word ' * 17}.'"  # 100 characters, with its indent
MOVES = "this.parentNode.querySelector('circle').setAttribute('cx', 20 + +this.value)"
COUNTS = "this.nextSibling.value = this.value"


def slider(script):
    """Shown as a lesson's widgets are: HTML for the page, and a live view for JupyterLab."""
    markup = f'<div><input type="range" oninput="{script}"><output></output>{DOT}</div>'
    return code(
        "import ipywidgets\nview = ipywidgets.IntSlider()._repr_mimebundle_()\n"
        f"display(view | {{'text/html': {markup!r}}}, raw=True)"
    )


SOUND = notebook(
    prose(
        "## Rotate\n\nRoPE turns by $m\\theta$, and $" + "x + " * 40 + "x$ is long.\n\n"
        "$$\n" + "q_1 k_1 + " * 20 + "0\n$$\n\n"
        "| " + " | ".join(["a_wide_heading"] * 8) + " |\n" + "|---" * 8 + "|\n" + "| 1 " * 8 + "|"
    ),
    code("import sys\nprint('word ' * 80)\nprint('A note.', file=sys.stderr)  # " + "wide " * 30),
    prose("<details><summary>Hint</summary>\n\nUse `sum` on $x^2$.\n\n</details>"),
    solution("answer = 42\nanswer"),
    code("print('drawn')", "hide-input"),
    slider(MOVES),
    prose(r"$$\left(" + "a + " * 8 + r"q k^\top \right)$$"),  # this cannot wrap, and must shrink
    code(f"if True:\n    {FULL_LINE}", "full"),
    code(f"display({{'text/html': {LABELLED!r}}}, raw=True)"),
)
FAULTY = notebook(
    prose("$\\nosuchcommand$ and $x^$\n\n![](../../book/_static/logo.svg)"),
    prose('<p style="width: 900px">Wide</p>\n\n<img alt="Gone" src="gone.png">'),
    prose('<script src="https://cdn.invalid/require.js"></script>'),
    prose('<div><svg height="9"></svg></div>'),
    prose(r"$$\left(" + "a + " * 14 + r"a \right)$$"),
    code("answer = 42", "solution"),
    slider(COUNTS),
)


@pytest.fixture(scope="module")
def sample(tmp_path_factory, chromium_path):
    root = tmp_path_factory.mktemp("book") / "a course"
    project = course(root, sound=SOUND, faulty=FAULTY, late=notebook(code("600 * 700")))
    for name in project.lessons()[:2]:
        assert refresh(project, name, Outputs(project.build)) is None
    render(project)
    with serving(project.build / "html") as address:
        yield project, f"{address}notebooks/part"


@pytest.fixture(scope="module")
def passed_axe():
    return []


@pytest.mark.parametrize("name", COURSE.pages())
def test_a_page_of_the_book_has_no_faults(book, chromium, passed_axe, name):
    if not (COURSE.build / "html" / f"{name}.html").is_file():
        pytest.skip("this page is newer than the built book")
    with browser.visit(chromium, f"{book}{name}.html") as seen:
        waiting = seen.page.locator("[data-lesson-state=waiting]").count()
        assert seen.page.locator("[data-lesson-state=failed]").count() == 0
        assert audit.audit(seen) + audit.inaccessible(seen.page, passed_axe) == []
        if waiting:
            pytest.skip("its outputs went unchecked, because this lesson has not been run")


def test_no_link_inside_the_book_is_broken(book):
    html = COURSE.build / "html"
    built = [name for name in COURSE.pages() if (html / f"{name}.html").is_file()]
    assert built
    assert audit.broken_links(html, built) == []


def test_a_link_to_a_missing_page_or_place_is_found(tmp_path):
    sound = ["#top", "a%20b.html#%C3%A9", "../book/a b.html?q=1&amp;r=2", "https://example.invalid"]
    broken = ["#bottom", "../outside.html", "a%20b.html#top", "gone.html"]
    html = tmp_path / "book"
    html.mkdir()
    (tmp_path / "outside.html").touch()
    (html / "a b.html").write_text('<h2 id="é">', encoding="utf-8")
    (html / "page.html").write_text("".join(f'<a id="top" href="{to}">' for to in sound + broken))
    assert audit.broken_links(html, ["page"]) == [
        f"page links to {link}, which is not in the book." for link in broken
    ]


def test_axe_sees_faults_among_repeats_in_folds_and_in_either_theme(sample, chromium):
    plain = '<p><a href="#">Sound</a></p><p><span>Sound</span></p>' * 3
    faulty = (
        '<p><a href="#"></a></p><p><span style="color: #ccc">Pale</span></p>'
        '<details><summary>More</summary><p style="color: #222">Dim</p></details>'
    )
    passed = []
    with browser.visit(chromium, f"{sample[1]}/late.html") as seen:
        assert audit.inaccessible(seen.page, passed) == []
    before = passed.copy()
    with browser.visit(chromium, f"{sample[1]}/late.html") as seen:
        section = seen.page.locator("article section").last
        section.evaluate("(box, html) => box.insertAdjacentHTML('beforeend', html)", plain + faulty)
        faults = sorted(audit.inaccessible(seen.page, passed))
    assert passed == before != []
    assert [fault.partition(":")[0] for fault in faults] == [
        "In the dark theme, color-contrast",
        "In the light theme, color-contrast",
        "In the light theme, link-name",
    ], faults
    assert "Dim" in faults[0] and "Pale" in faults[1]


def test_wide_content_folds_and_widgets_pass_the_audit(sample, chromium):
    with browser.visit(chromium, f"{sample[1]}/sound.html") as seen:
        assert seen.page.locator("article mjx-container").count() == 5
        assert seen.page.locator("article input[type=range]").count() == 1
        assert "require.js" not in seen.page.content()
        assert audit.audit(seen) == []


def test_the_audit_sees_each_fault(sample, chromium):
    with browser.visit(chromium, f"{sample[1]}/faulty.html") as seen:
        faults = audit.audit(seen)
    expected = {
        "starts unfolded": 1,
        "Math did not render": 2,
        "no alt text": 2,
        "did not load": 1,
        "Slider 1 does not change": 1,
        "a formula is cut off": 1,
        "Wider than a phone": 1,
        "is missing": 1,
        "asks the network": 1,
    }
    assert {words: sum(words in fault for fault in faults) for words in expected} == expected


@pytest.mark.parametrize(
    ("style", "fault"),
    [
        ("pre, .book-line { white-space: pre !important }", "At 1280 px, code is cut off"),
        ("span.math { overflow: auto hidden !important }", "At 1280 px, a formula is cut off"),
        ("svg { min-width: 0 !important } text { font-size: 9px !important }", "px: Tiny"),
    ],
)
def test_the_audit_sees_a_layout_that_cannot_be_read(sample, chromium, style, fault):
    with browser.visit(chromium, f"{sample[1]}/sound.html") as seen:
        seen.page.add_style_tag(content=style)
        assert fault in "\n".join(audit.audit(seen))


def test_a_full_line_fits_a_laptop_and_wraps_under_itself_on_a_phone(sample, chromium):
    starts_of_rows = """line => {
        const all = new Range(), rows = new Map();
        all.selectNodeContents(line);
        for (const {top, left} of all.getClientRects()) if (!rows.has(top)) rows.set(top, left);
        return [...rows.values()];
    }"""
    assert len(f"    {FULL_LINE}") == 100
    with browser.visit(chromium, f"{sample[1]}/sound.html") as seen:
        assert seen.page.evaluate("innerWidth - document.documentElement.clientWidth") > 0
        line = seen.page.locator(".tag_full .book-line").last
        assert len(line.evaluate(starts_of_rows)) == 1
        seen.page.set_viewport_size({"width": browser.PHONE, "height": 740})
        _, *further_rows = line.evaluate(starts_of_rows)
        assert min(further_rows) > line.locator(".n").bounding_box()["x"]
        seen.page.locator(".tag_full pre").select_text()
        assert seen.page.evaluate("`${getSelection()}`").rstrip() == f"if True:\n    {FULL_LINE}"


def test_a_reader_unfolds_a_solution_and_downloads_the_lesson(sample, chromium):
    with browser.visit(chromium, f"{sample[1]}/sound.html") as seen:
        seen.page.get_by_text("Show the solution").click()
        assert seen.page.locator(".tag_solution .cell_input").is_visible()
        assert "Colab" not in seen.page.locator("article").inner_text()
        with seen.page.expect_download() as download:
            seen.page.get_by_text("Download notebook").click()
        assert download.value.suggested_filename == "sound.ipynb"
        assert "REPOSITORY" in download.value.path().read_text(encoding="utf-8")


def test_a_phone_reaches_the_contents_and_the_search(sample, chromium):
    with browser.visit(chromium, f"{sample[1]}/sound.html", width=browser.PHONE) as seen:
        seen.page.locator(".bd-header-article .primary-toggle").click()
        seen.page.get_by_role("link", name="Welcome").first.click()
        seen.page.wait_for_url("**/welcome.html")
        seen.page.locator(".bd-header-article .search-button__button").click()
        seen.page.keyboard.type("RoPE\n")
        seen.page.wait_for_url("**/sound.html#rotate")
        assert seen.errors + seen.outside == []


def test_an_open_page_fills_in_when_its_lesson_finishes(sample, chromium):
    project, address = sample
    with browser.visit(chromium, f"{address}/late.html") as seen:
        assert seen.page.get_by_text("has not been run yet").is_visible()
        refresh(project, "notebooks/part/late", Outputs(project.build))
        render(project)
        seen.page.get_by_text("420000").wait_for()
        assert seen.page.locator(".lesson-notice").count() == 0


def test_preview_builds_one_lesson_apart_from_the_book(root, chromium_path, capsys):
    project = course(root, first=notebook(prose("[On](second.ipynb)")), second=notebook())
    assert preview.preview(project, project.notebook("notebooks/part/first")) == 0
    assert "No problems." in capsys.readouterr().out
    assert [path.name for path in project.build.iterdir()] == ["preview"]
    light, dark = (
        (project.build / "preview" / "first" / f"first-{look}-01.png").read_bytes()
        for look in ("light", "dark")
    )
    assert light != dark
