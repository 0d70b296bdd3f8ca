"""The model in a page, in Chromium: how fast it writes, and whether typing waits for it.

python benchmarks/page_model.py              the built book's welcome page
python benchmarks/page_model.py PAGE.html    or a base model from `companion export`
"""

import argparse
import statistics
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tools.browser import chromium  # noqa: E402

TYPED = "One winter morning, a boy called Ravi wore his best silver scarf to the castle."

# From a click on "Write again" to the last token on the screen. The view paces its writing.
AS_SHOWN = """async card => {
    const began = performance.now(), ask = card.model.ask;
    let writing;
    card.model.ask = (...request) => (writing = ask.apply(card.model, request));
    card.querySelector(".live-main").click();
    delete card.model.ask;
    const { count } = await writing;
    await new Promise(requestAnimationFrame);
    return 1000 * count / (performance.now() - began);
}"""
UNPACED = """async card => {
    const began = performance.now();
    const { count } = await card.model.ask("write", { text: "", sampling: { temperature: 0.5 } });
    return 1000 * count / (performance.now() - began);
}"""
# From each key to the frame that shows it. Every key also starts the model again.
WATCH_KEYS = """() => {
    window.waits = [];
    addEventListener("keydown", key => requestAnimationFrame(() =>
        setTimeout(() => waits.push(performance.now() - key.timeStamp))), true);
}"""


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f}–{max(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "page", nargs="?", type=Path, default=ROOT / "_build/html/book/welcome.html"
    )
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if not arguments.page.is_file():
        sys.exit(f"{arguments.page} does not exist. `python run.py` builds the welcome page.")

    with chromium() as browser:
        page, urls = browser.new_page(), set()
        page.on("request", lambda request: urls.add(urlsplit(request.url)))
        page.goto(arguments.page.resolve().as_uri())
        page.locator(".live-under .live-written:not(:empty)").wait_for()
        ready = page.evaluate("performance.now()")
        card = page.locator(".live-card")
        shown = [card.evaluate(AS_SHOWN) for _ in range(arguments.repeats)]
        unpaced = [card.evaluate(UNPACED) for _ in range(arguments.repeats)]

        card.get_by_role("textbox").fill("")
        page.evaluate(WATCH_KEYS)
        page.keyboard.type(TYPED, delay=80)
        waits = page.evaluate("waits")
        print(f"Chromium {browser.version}. Median (least–most).")

    files = [Path(url2pathname(url.path)) for url in urls if url.scheme == "file"]
    size = sum(file.stat().st_size for file in files)
    print(f"Loaded: {size / 1e6:.2f} MB in {len(files)} files. First token after {ready:.0f} ms")
    print(f"Tokens a second, as shown: {spread(shown)}")
    print(f"Tokens a second, unpaced: {spread(unpaced)}")
    print(f"Milliseconds from a key to its frame, while it writes: {spread(waits)}")


if __name__ == "__main__":
    main()
