"""Draw a lesson's diagrams without running the lesson, check their labels, and photograph them."""

from pathlib import Path
from unittest.mock import patch

from nbformat import NotebookNode
from playwright.sync_api import Page

from companion import course
from companion.course import diagrams
from companion.course.book import lesson
from companion.course.markup import Html, styled
from tools.browser import chromium

CROWDED = """() => [...document.querySelectorAll('.llama-diagram svg')].flatMap(svg => {
    const words = [...svg.querySelectorAll('text')], found = [];
    const place = part => part.getBoundingClientRect();
    const inside = (a, b) => a.left >= b.left - .5 && a.right <= b.right + .5
        && a.top >= b.top - 2 && a.bottom <= b.bottom + 2;
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 5;
    for (const part of svg.querySelectorAll('text, rect, polyline'))
        if (!inside(place(part), place(svg))) found.push(`Cut off: ${part.outerHTML}`);
    words.forEach((word, i) => {
        const box = word.closest('.llama-box')?.querySelector('rect'), text = word.textContent;
        if (box && !inside(place(word), place(box))) found.push(`Too large for its box: ${text}`);
        if (word.getAttribute('font-size') < 11) found.push(`Too small: ${text}`);
        for (const other of words.slice(0, i))
            if (overlap(place(word), place(other)))
                found.push(`On top of each other: ${other.textContent} and ${text}`);
    });
    return found;
})"""


def drawn(notebook: NotebookNode) -> list[Html]:
    """What the cells tagged `diagram` show. Each may use only the name `course`."""
    shown: list[Html] = []
    with patch.object(diagrams, "publish", shown.append):
        for cell in notebook.cells:
            if lesson.tagged(cell, "diagram"):
                exec(cell.source, {"course": course})
    return shown


def lay_out(page: Page, pictures: list[Html]) -> list[str]:
    """Put the diagrams on the page, and return what is wrong with their labels."""
    body = "<hr>".join(styled(picture.html) for picture in pictures)
    page.set_content(f'<meta name="color-scheme" content="light dark"><body>{body}')
    return page.evaluate(CROWDED)


def photograph(notebooks: list[Path], folder: Path) -> int:
    """One picture for each lesson: light on a desktop, and beside it dark on a phone."""
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    faults = []
    with chromium() as browser:
        wide = browser.new_page(viewport={"width": 790, "height": 100})
        phone = browser.new_page(viewport={"width": 360, "height": 100}, color_scheme="dark")
        for notebook in notebooks:
            pictures, file = drawn(lesson.read(notebook)), folder / f"{notebook.stem}.png"
            shots = []
            for page in (wide, phone):
                faults += [f"{notebook.stem}: {fault}" for fault in lay_out(page, pictures)]
                page.locator("html").screenshot(path=file)
                shots.append(Image.open(file).convert("RGB"))
            both = Image.new("RGB", (sum(s.width for s in shots), max(s.height for s in shots)))
            both.paste(shots[0])
            both.paste(shots[1], (shots[0].width, 0))
            both.save(file)
            print(file)
    print(*dict.fromkeys(faults) or ["No problems."], sep="\n")
    return 1 if faults else 0
