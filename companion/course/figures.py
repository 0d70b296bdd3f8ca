"""One style for every figure: inline SVG whose ink follows the page, light or dark."""

import io
import re
import warnings
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.rcsetup import cycler

from companion.course.colors import COLORS
from companion.course.markup import Html, publish
from companion.errors import CompanionError
from companion.files import digest

INK = COLORS["ink"]
PIXELS_PER_INCH = 96
PHONE_WIDTH = 325  # the pixels that a figure gets on a screen of 375
SMALLEST_LABEL = 10  # pixels, on that screen
SLANT: dict[str, Any] = {"rotation": 55, "ha": "right", "va": "center", "rotation_mode": "anchor"}
STYLE: dict[Any, Any] = {
    "font.size": 11,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "xtick.labelsize": 10,
    "ytick.labelsize": 10,
    "legend.fontsize": 10,
    "legend.frameon": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.color": COLORS["grey"],
    "ytick.color": COLORS["grey"],
    "axes.edgecolor": COLORS["grey"],
    "grid.color": COLORS["grey"],
    "grid.alpha": 0.25,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[color for color in COLORS.values() if color != INK]),
    "lines.linewidth": 2,
    "image.cmap": "cividis",
}


def figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (5.2, 3.0), **options: Any
) -> tuple[Figure, Any]:
    """Like `plt.subplots`, in the book's style. Wider than 5.5 inches is too small on a phone."""
    matplotlib.rcParams.update(STYLE)
    fig = Figure(figsize=size, layout="constrained")
    return fig, fig.subplots(rows, columns, **options)


def show(*figures: Figure, alt: str) -> None:
    """Show figures side by side, or stacked on a phone. `alt` says what a reader would see."""
    publish(picture(figures, alt))


def picture(figures: Sequence[Figure], alt: str) -> Html:
    if not alt.strip():
        raise CompanionError("A figure needs alt text: say in a sentence what it shows.")
    drawings = "".join(_svg(fig) for fig in figures)
    attributes = f'class="llama-figure llama-row" role="img" aria-label="{escape(alt)}"'
    return Html(f"<div {attributes}>{drawings}</div>", f"Figure: {alt}")


def as_images(html: str, alt: str) -> str:
    """The figures in some HTML as `<img>`, which even an untrusted notebook shows."""
    spaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    style = "background:white;font-family:sans-serif;--least:0px"
    images = ""
    for box, body in re.findall(r'<svg ([^>]*) style="--phone:[^>]*>(.*?</svg>)', html, re.DOTALL):
        file = b64encode(f'<svg {spaces} {box} style="{style}">{body}'.encode()).decode()
        images += f'<img src="data:image/svg+xml;base64,{file}" alt="{escape(alt)}">'
    return images


def heatmap(
    ax: Axes,
    values: Any,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    *,
    numbers: str = "",
    limit: float | None = None,
) -> AxesImage:
    """Draw a matrix: blue above zero, red below, and the page's own colour at zero.

    `numbers` is a format, such as ".1f", to write each value in its cell. `limit` is the value
    that gets the full colour. Cells that hold −inf or NaN are grey.
    """
    data = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=float)
    finite = data[np.isfinite(data)]
    limit = limit or float(np.abs(finite).max(initial=0)) or 1.0
    ramp = [to_rgba(COLORS["blue"], 0.05), to_rgba(COLORS["blue"], 0.85)]
    stops = [(0.0, ramp[0]), (1.0, ramp[1])]
    if signed := bool((finite < 0).any()):
        below = [(0.0, to_rgba(COLORS["red"], 0.85)), (0.499, to_rgba(COLORS["red"], 0.05))]
        stops = [*below, (0.5, ramp[0]), (1.0, ramp[1])]
    scale = LinearSegmentedColormap.from_list("llama", stops)
    colors = scale.with_extremes(bad=to_rgba(COLORS["grey"], 0.22))
    image = ax.imshow(data, colors, vmin=-limit * signed, vmax=limit, interpolation="none")

    if rows is not None:
        ax.set_yticks(range(len(rows)), rows, parse_math=False)
    if columns is not None:
        is_long = max(map(len, columns)) > 2
        ax.set_xticks(range(len(columns)), columns, parse_math=False, **(SLANT if is_long else {}))
    ax.tick_params(length=0, pad=5)
    ax.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(data) if numbers else ():
        text = "0" if value == 0 else format(value, numbers).replace("inf", "∞").replace("-", "−")
        ax.text(column, row, text, ha="center", va="center", size=10, in_layout=False)
    return image


def _svg(fig: Figure) -> str:
    for ax in fig.axes:  # thousands of dots are lighter as pixels
        for dots in ax.collections:
            if len(np.asarray(dots.get_offsets())) > 500:
                dots.set_rasterized(True)
    file = io.StringIO()
    settings: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "llama"}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the browser sets the text
        fig.savefig(file, format="svg", transparent=True, dpi=150)

    body = file.getvalue().partition("</metadata>")[2]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # it would reach the whole page
    body = re.sub(r"<[^>]+>", _lighter_tag, body)
    body = re.sub(r">\s*\n\s*<", "><", body).strip()
    # Ids are shared by the whole page, so each figure gets its own.
    body = re.sub(r'( id="|url\(#|href="#)', rf"\1f{digest(body)[:6]}", body)
    width, height = fig.get_size_inches()
    box = f'viewBox="0 0 {72 * width:g} {72 * height:g}" width="{PIXELS_PER_INCH * width:.0f}"'
    least = SMALLEST_LABEL * 72 * width / PHONE_WIDTH  # in the figure's own units
    return f'<svg {box} style="--phone:{least:.2f}px" aria-hidden="true">{body}'


def _lighter_tag(match: re.Match[str]) -> str:
    tag = " ".join(match[0].split()).replace(INK, "currentColor")
    tag = re.sub(r'^<g id="[^"]*"', "<g", tag)
    tag = re.sub(r"font-family: 'DejaVu Sans',[^;\"]*;? ?", "", tag)
    tag = re.sub(r"([:;]) ", r"\1", tag)
    if tag.startswith("<text") or "font-size:1" in tag:  # any text but a formula's small exponents
        tag = re.sub(r"font-size:([\d.]+px)", r"font-size:max(\1,var(--least))", tag)
    return tag if tag.startswith("<image") else re.sub(r"(\d\.\d\d)\d+", r"\1", tag)
