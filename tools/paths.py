"""Keep the paths of the machine that builds the book out of it.

In what a lesson prints, each becomes the path that a reader would see, working in the lesson's
folder with the default settings.
"""

import html
import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import companion

Places = dict[Path, str]  # a folder of this machine, and what a reader has in its place

CHECKOUT = "../.."  # from notebooks/PART/
VARIABLES = {
    "COMPANION_CACHE": "~/.cache/companion",
    "COMPANION_WORK": CHECKOUT,
    "HF_HOME": "~/.cache/huggingface",
    "HF_HUB_CACHE": "~/.cache/huggingface/hub",
    "XDG_CACHE_HOME": "~/.cache",
}
# A path starts after a colour code, `file://` or a spelled-out newline, or else not inside a word,
# a longer path, a closing tag or base64.
STARTS = r"(?:(?<=\dm)(?<![\w+/]{6})|(?<=file://)|(?<=\\n)|(?<![\w.~+/<-]))"
ENDS = r"(?![\w-]|\.\w)"
# One quoted word of a command. After a colon or a comma, the quotes are Python's.
SHELL_WORD = re.compile(r"(?<![:,=] )(?<= )('|&#x27;|&#39;)([^'<\n]+?)\1(?=[\s<]|$)")


def places(folder: Path | None = None, cache: Path | None = None) -> Places:
    """For a lesson that ran in `folder`, with `cache` as its COMPANION_CACHE."""
    found = {
        Path(tempfile.gettempdir()): "$TMPDIR",
        Path.home(): "~",
        Path(companion.__file__).parents[1]: CHECKOUT,
    }
    if sys.prefix != sys.base_prefix:
        found[Path(sys.prefix)] = f"{CHECKOUT}/.venv"
    for variable, usual in VARIABLES.items():
        if os.environ.get(variable):
            found[Path(os.environ[variable]).expanduser().absolute()] = usual
    if cache:
        found[cache] = VARIABLES["COMPANION_CACHE"]
    if folder:
        found[folder] = "."
    found |= {path.resolve(): usual for path, usual in found.items()}
    return {path: usual for path, usual in found.items() if path != path.parent}  # home may be /


def portable(output: Any, known: Places) -> Any:
    """A copy of a cell's outputs, or of any part of them, with the paths rewritten."""
    if isinstance(output, dict):
        return {key: portable(value, known) for key, value in output.items()}
    if isinstance(output, list):
        return [portable(value, known) for value in output]
    if not isinstance(output, str):
        return output

    def unquote(word: re.Match[str]) -> str:
        """The shell does not expand a `~` in quotes, and the new path may need none."""
        rewritten = _rewrite(word[2], known)
        if _needs_quotes(word[2]) and not _needs_quotes(rewritten.replace("~", "")):
            return rewritten
        return word[0]

    return _rewrite(SHELL_WORD.sub(unquote, output), known)


def found_in(text: str, known: Places) -> list[str]:
    """Each path of this machine that the text shows, with a little of what follows it."""
    patterns = "|".join(_pattern(path) for path in known)
    return re.findall(rf"(?:{patterns})[^\s<]{{0,60}}", text)


def _rewrite(text: str, known: Places) -> str:
    for path in sorted(known, key=lambda path: -len(str(path))):  # a folder before its parent
        if known[path] == ".":
            text = re.sub(_pattern(path) + r"[/\\]+(?=[\w.])", "", text)
        text = re.sub(_pattern(path), known[path], text)
    return text


def _pattern(path: Path) -> str:
    """Matches the path however it is escaped, and where a line was wrapped at a space in it."""
    plain = str(path)
    spellings = {
        plain,
        quote(path.as_posix()),
        json.dumps(plain)[1:-1],
        repr(plain)[1:-1],
        plain.replace("'", "'\"'\"'"),
        plain.replace(" ", "\\ "),
    }
    spellings |= {html.escape(text, quotes) for text in spellings for quotes in (True, False)}
    either = "|".join(r"\s+".join(map(re.escape, text.split(" "))) for text in sorted(spellings))
    return f"(?={re.escape(plain[0])}){STARTS}(?:{either}){ENDS}"


def _needs_quotes(word: str) -> bool:
    return shlex.quote(word) != word
