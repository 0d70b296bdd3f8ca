"""Open a built page in real Chromium, which is cut off from everything but loopback."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Page, Route, sync_playwright

from companion.errors import CompanionError

DESKTOP, PHONE = 1280, 360
NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SETTLE = """async () => {
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    const starting = ".llama-live:not([data-started]), .llama-live [aria-busy=true]";
    while (document.querySelector(starting)) await new Promise(requestAnimationFrame);
    for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);  // for fit.js
}"""


def find_chromium() -> str:
    chosen = os.environ.get("COMPANION_CHROMIUM")
    if found := next(filter(None, map(shutil.which, [chosen] if chosen else NAMES)), None):
        return found
    if chosen:
        raise CompanionError(f"COMPANION_CHROMIUM names {chosen}, which is not a program.")
    raise CompanionError(
        "Chromium is not on PATH. Install it, or name it or Chrome in COMPANION_CHROMIUM."
    )


@contextmanager
def chromium() -> Iterator[Browser]:
    program = find_chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=FLAGS,
            ignore_default_args=["--hide-scrollbars"],  # a reader sees them, and they take room
        )
        try:
            yield browser
        finally:
            browser.close()


@dataclass
class Visit:
    page: Page
    outside: list[str] = field(default_factory=list)  # requests that tried to leave loopback
    errors: list[str] = field(default_factory=list)  # missing files and script errors


@contextmanager
def visit(
    browser: Browser, url: str, scheme: Literal["light", "dark"] = "light", width: int = DESKTOP
) -> Iterator[Visit]:
    with browser.new_context(viewport={"width": width, "height": 900}, color_scheme=scheme) as tab:
        seen = Visit(tab.new_page())

        def refuse(route: Route) -> None:
            seen.outside.append(route.request.url)
            route.abort()

        # A file has no host.
        tab.route(lambda target: urlsplit(target).hostname not in ("127.0.0.1", None), refuse)
        seen.page.on("pageerror", lambda error: seen.errors.append(f"A script failed: {error}"))
        seen.page.on(
            "response",
            lambda got: seen.errors.append(f"{got.url} is missing.") if got.status >= 400 else None,
        )
        seen.page.set_default_timeout(90_000)
        seen.page.goto(url)
        seen.page.evaluate(SETTLE)
        yield seen


def photograph(browser: Browser, url: str, stem: Path) -> list[Path]:
    """Save a page light, dark and on a phone, cut into pictures short enough to read."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    looks: list[tuple[str, Literal["light", "dark"], int]] = [
        ("light", "light", DESKTOP),
        ("dark", "dark", DESKTOP),
        ("phone", "light", PHONE),
    ]
    saved = []
    tallest, header = 1800, 64  # the header covers the top of each picture
    for look, scheme, width in looks:
        for old in stem.parent.glob(f"{stem.name}-{look}-*.png"):
            old.unlink()
        with visit(browser, url, scheme, width) as seen:
            # A whole-page shot would lay the page out again, without its scrollbar. So we scroll.
            seen.page.set_viewport_size({"width": width, "height": tallest})
            height = seen.page.evaluate("document.documentElement.scrollHeight")
            for number, top in enumerate(range(0, height - header, tallest - header), start=1):
                seen.page.evaluate("top => scrollTo({top, behavior: 'instant'})", top)
                saved.append(stem.with_name(f"{stem.name}-{look}-{number:02}.png"))
                seen.page.screenshot(path=saved[-1], style="#pst-back-to-top { opacity: 0 }")
    return saved
