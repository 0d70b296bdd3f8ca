"""Find what is wrong with a page as a reader meets it. Each function returns a list of faults."""

import html
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Locator, Page

from companion.errors import require
from tools.browser import DESKTOP, PHONE, SETTLE, Visit

# The nearest element around a slider that also holds something to look at.
WIDGET = """slider => {
    const output = slider.closest('.output, .cell_output, article');
    let box = slider.parentElement;
    while (box !== output && !box.querySelector('img, svg, canvas, table')) box = box.parentElement;
    return box;
}"""
# A thumb that moves and a label that counts would make a dead widget look alive.
HIDE_CONTROLS = """
    article :is(input, output, label), .headerlink, #pst-back-to-top { display: none !important }
    .bd-header-article { opacity: 0 !important }
"""
# Half way through fading in, text has too little contrast.
HOLD_STILL = "* { transition: none !important; animation: none !important }"

OVERFLOWING = """() => {
    const edge = document.documentElement.clientWidth + 1;
    const article = document.querySelector('article');
    const scrolls = box => box !== article && (
        /auto|scroll/.test(getComputedStyle(box).overflowX)
            && box.getBoundingClientRect().right <= edge
        || scrolls(box.parentElement));
    const wide = [...article.querySelectorAll('*')].filter(box =>
        box.getBoundingClientRect().right > edge && box.checkVisibility()
        && !box.closest('mjx-assistive-mml, svg *') && !scrolls(box.parentElement));
    const found = wide.filter(box => !wide.includes(box.parentElement))
        .map(box => box.outerHTML.slice(0, 100));
    if (!found.length && document.documentElement.scrollWidth > edge) found.push('the page');
    return found;
}"""

CUT_CODE = """blocks => blocks.filter(block => block.scrollWidth > block.clientWidth + 1)
    .map(block => block.textContent.trim().slice(0, 60))"""
# A glyph may reach outside its box, so a box that hides or scrolls what overflows will cut it.
CUT_FORMULAS = """formulas => formulas
    .filter(formula => [formula, ...formula.querySelectorAll('mjx-container')].some(box =>
        box.checkVisibility() && getComputedStyle(box).overflow !== 'visible'))
    .map(formula => formula.textContent.trim().slice(0, 60))"""
LEAST_LABEL = 9.9  # pixels. fit.js aims at 10
# Each drawing's smallest label, as [pixels on the screen, words]. An exponent is part of a label.
SMALLEST_LABELS = """async () => {
    const measure = text => {
        const {a, b} = text.getScreenCTM();
        const written = [text, ...text.querySelectorAll('tspan')]
            .filter(part => [...part.childNodes].some(node => node.data?.trim()));
        const sizes = written.map(part => parseFloat(getComputedStyle(part).fontSize));
        return [Math.hypot(a, b) * Math.max(...sizes), text.textContent.trim()];
    };
    const smallest = svg => [...svg.querySelectorAll('text')]
        .filter(text => text.textContent.trim() && text.checkVisibility())
        .map(measure).sort((a, b) => a[0] - b[0]).slice(0, 1);
    const found = [...document.querySelectorAll('article svg')].flatMap(smallest);
    // A script cannot look inside an image, so a copy is drawn at the same size.
    for (const image of document.querySelectorAll('article img[src$=".svg"]')) {
        if (!image.naturalWidth) continue;
        const copy = document.body.appendChild(document.createElement('div'));
        copy.innerHTML = await (await fetch(image.src)).text();
        copy.querySelector('svg').style = `width: ${image.width}px; height: ${image.height}px`;
        found.push(...smallest(copy.querySelector('svg')));
        copy.remove();
    }
    return found;
}"""

# axe-core takes many seconds over a whole lesson, and the book repeats a few kinds of thing. So we
# drop each block that holds nothing new: no element with other ancestors, attributes or overflow.
DROP_REPEATS = """passed => {
    const article = document.querySelector('article');
    article.querySelectorAll('details').forEach(fold => fold.open = true);
    const WORDS = /^(id|href|src|alt|title|for|aria-label|data-.*|ctxtmenu_counter)$/;
    const kindOf = box => [
        box.localName,
        ...[...box.attributes].map(a => a.name + (WORDS.test(a.name) ? !a.value.trim() : a.value)),
        [...box.childNodes].some(node => node.data?.trim()),
        box.scrollWidth > box.clientWidth,
    ].join();
    const kinds = new Map(passed.map((kind, i) => [kind, i])), repeats = [], insides = [];
    const isNew = (box, around) => {
        const kind = around + kindOf(box), known = kinds.has(kind);
        if (!known) kinds.set(kind, kinds.size);
        const picture = box.matches('svg[role=img], svg[aria-hidden=true], mjx-container');
        if (picture) insides.push(...box.querySelectorAll(':scope > :not(title)'));
        const children = picture ? [] : [...box.children];
        const fresh = children.map(child => isNew(child, kinds.get(kind))).includes(true) || !known;
        const block = box.matches('section > *, tbody > tr, li, pre > span, .llama-step');
        if (!fresh && block) repeats.push(box);
        return fresh;
    };
    isNew(article, '');
    insides.forEach(box => box.remove());
    // A token of code leaves its text behind, so that its block stays as wide.
    repeats.forEach(box => box.replaceWith(box.matches('pre > span') ? box.textContent : ''));
    article.normalize();
    document.querySelectorAll('.bd-sidebar-primary nav').forEach(contents => contents.remove());
    return [...kinds.keys()];
}"""
COLOUR_RULES = ["color-contrast", "link-in-text-block"]
AXE = """async options => {
    const found = await axe.run('article', {resultTypes: ['violations'], ...options});
    return found.violations.flatMap(rule => rule.nodes
        .filter(node => ['serious', 'critical'].includes(node.impact))
        .map(node => `${rule.id}: ${node.html.slice(0, 120)} ${node.failureSummary}`));
}"""


def audit(seen: Visit) -> list[str]:
    page = seen.page
    faults = open_solutions(page)
    page.evaluate("document.querySelectorAll('article details').forEach(d => d.open = true)")
    faults += broken_math(page) + bad_images(page) + dead_sliders(page)
    faults += unreadable(page, DESKTOP) + unreadable(page, PHONE) + overflow_on_a_phone(page)
    return faults + seen.errors + [f"It asks the network for {url}" for url in seen.outside]


def open_solutions(page: Page) -> list[str]:
    return [
        f"A solution starts unfolded: {code.inner_text()[:60]}"
        for code in page.locator(".tag_solution .cell_input").all()
        if code.is_visible()
    ]


def broken_math(page: Page) -> list[str]:
    # MathJax draws a command that it does not know in red, and reports no error.
    broken = page.locator(
        "article .math:not(:has(mjx-container)), article .math:has(mjx-merror), "
        "article .math:has(mjx-mtext[style*='red'])"
    )
    return [f"Math did not render: {text.strip()[:60]}" for text in broken.all_text_contents()]


def bad_images(page: Page) -> list[str]:
    images = page.eval_on_selector_all(
        "article img",
        """images => images.map(image => ({
            alt: image.alt.trim(),
            source: image.src.slice(0, 80),
            broken: image.complete && !image.naturalWidth,
        }))""",
    )
    unnamed = page.locator(
        "article svg:not([aria-hidden], [aria-label], [aria-label] *, :has(> title), svg *), "
        "article [role=img]:not([aria-hidden], [aria-label], :has(> title))"
    )
    faults = ["A drawing has no alt text: give it an aria-label."] * unnamed.count()
    for image in images:
        # Given no alt text, Sphinx fills in the file's name.
        if not image["alt"] or image["alt"].endswith((".png", ".svg", ".jpg", ".jpeg", ".gif")):
            faults.append(f"An image has no alt text: {image['source']}")
        if image["broken"]:
            faults.append(f"An image did not load: {image['source']}")
    return faults


def dead_sliders(page: Page) -> list[str]:
    sliders = page.locator("article input[type=range]").all()
    return [
        f"Slider {number} does not change its picture."
        for number, slider in enumerate(sliders, start=1)
        if not _changes_its_picture(slider)
    ]


def _changes_its_picture(slider: Locator) -> bool:
    widget = slider.evaluate_handle(WIDGET).as_element()
    assert widget is not None

    def picture_after(key: str) -> bytes:
        slider.press(key)
        return widget.screenshot(style=HIDE_CONTROLS, animations="disabled")

    first = picture_after("Home")
    # The second step too: the two ends of a full turn look alike.
    return picture_after("ArrowRight") != first or picture_after("End") != first


def unreadable(page: Page, width: int) -> list[str]:
    """Code and formulas that are cut off in a window this wide, and labels that are too small."""
    _resize(page, width)
    code = page.eval_on_selector_all("article pre", CUT_CODE)
    formulas = page.eval_on_selector_all("article .math", CUT_FORMULAS)
    faults = [f"code is cut off: {start}" for start in code]
    faults += [f"a formula is cut off, or has scrollbars: {start}" for start in formulas]
    for size, words in page.evaluate(SMALLEST_LABELS):
        if size < LEAST_LABEL:
            faults.append(f"a figure's label is only {size:.1f} px: {words}")
    return [f"At {width} px, {fault}" for fault in faults]


def _resize(page: Page, width: int) -> None:
    page.add_style_tag(content=HOLD_STILL)
    page.set_viewport_size({"width": width, "height": 900})
    page.evaluate(SETTLE)


def overflow_on_a_phone(page: Page) -> list[str]:
    _resize(page, PHONE)
    return [f"Wider than a phone: {element}" for element in page.evaluate(OVERFLOWING)]


def inaccessible(page: Page, passed: list[str]) -> list[str]:
    """axe-core's serious and critical findings, light and dark. This spoils the page.

    `passed` starts empty, and gathers the kinds of element on pages that had no finding.
    """
    axe = require("axe_playwright_python.base", "test", "Checking accessibility")
    _resize(page, DESKTOP)
    kinds = page.evaluate(DROP_REPEATS, passed)
    if kinds == passed:
        return []
    page.add_script_tag(path=axe.AXE_FILE_PATH)
    faults = []
    for theme, options in [("light", {}), ("dark", {"runOnly": COLOUR_RULES})]:
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        faults += [f"In the {theme} theme, {fault}" for fault in page.evaluate(AXE, options)]
    if not faults:
        passed[:] = kinds
    return faults


def broken_links(book: Path, names: list[str]) -> list[str]:
    """Links from these pages of a built book to a file, or a place in a page, that is not there."""
    anchors: dict[Path, set[str]] = {}
    faults = []
    for name in names:
        page = book / f"{name}.html"
        for link in sorted(set(re.findall(r'<a\s[^>]*?href="([^"]*)"', page.read_text("utf-8")))):
            url = urlsplit(html.unescape(link))
            if url.scheme or url.netloc:
                continue
            target = (page.parent / unquote(url.path) if url.path else page).resolve()
            found = target.is_file() and target.is_relative_to(book.resolve())
            if found and url.fragment:
                if target not in anchors:
                    anchors[target] = set(re.findall(r'\sid="([^"]*)"', target.read_text("utf-8")))
                found = unquote(url.fragment) in anchors[target]
            if not found:
                faults.append(f"{name} links to {link}, which is not in the book.")
    return faults
