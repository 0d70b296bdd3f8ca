"""Mark each line of code, so that one that is too long can wrap with a hanging indent."""

import re
from collections.abc import Iterable, Iterator

from pygments.formatters import HtmlFormatter  # type: ignore[import-untyped]

Lines = Iterable[tuple[int, str]]  # as Pygments passes them: whether it is code, and its HTML


class LineFormatter(HtmlFormatter):
    def wrap(self, source: Lines) -> Lines:
        return super().wrap(_marked(source))


def _marked(source: Lines) -> Iterator[tuple[int, str]]:
    for is_code, markup in source:
        text = re.sub(r"<[^>]*>", "", markup)
        if is_code and text.strip():
            indent = len(text) - len(text.lstrip(" "))
            line = markup.removesuffix("\n")
            markup = f'<span class="book-line" style="--indent:{indent}ch">{line}</span>\n'
        yield is_code, markup
