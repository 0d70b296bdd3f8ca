"""The book uses only what `tools/surface.txt` lists."""

import ast
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from tools import surface

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "deploy" / "README.md", *sorted(ROOT.glob("book/*.md"))]
LESSONS = sorted(ROOT.glob("notebooks/*/*.ipynb"))
LISTED = surface.entries(surface.LIST.read_text(encoding="utf-8"))
GROUPS = {match[1] for name in LISTED if (match := re.fullmatch(r"companion (\w+) \w+", name))}
# Private names that a page shows in order to explain them, and the authors' own tools.
LOOKS_INSIDE = {
    "api.md": {"companion.train"},
    "grpo.ipynb": {f"companion.train.objectives.grpo.{name}" for name in ("GRPO", "Rollouts")},
    "install.md": {"companion.course.book", "companion.course.book.constraints"},
    "using.md": {"companion.train.objectives"},
}


def read(path):
    """All of a page's text, and its Python."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text, "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    code = "\n".join(source for kind, source in cells if kind == "code")
    return "\n".join(source for _, source in cells), re.sub(r"(?m)^[%!].*", "", code)


def python_used(text, code):
    """Each dotted name that the code imports or reaches through an import, or the text mentions."""
    tree, bound, used = ast.parse(code), {}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in bound and re.fullmatch(r"[\w.]+", rest):
                used.add(f"{bound[first]}.{rest}")
    used |= {*bound.values(), *re.findall(r"(?<![\w./])(?<!from )companion(?:\.\w+)+", text)}
    return {name.removesuffix(".__name__") for name in used if name.startswith("companion.")}


def is_public(name):
    """It is listed, or is a module that holds something listed, or is a part of a constant."""
    listed = [entry.removeprefix("torchrun -m ") for entry in LISTED]
    owner = name.rpartition(".")[0]
    return any(f"{entry}.".startswith(f"{name}.") for entry in listed) or (
        owner in LISTED and owner.rpartition(".")[2].isupper()
    )


def commands_used(text):
    """Each command, flag and recipe key in a line of shell, or between backticks."""
    text = re.sub(r"\\\n", " ", text)
    for line in re.findall(r"(?m)(?:^ *(?:\$ |!)?|`)companion ([a-z][^`#|>&\n]*)", text):
        words = re.sub(r"\"[^\"]*\"|'[^']*'", "TEXT", line).split()
        if words[0] in GROUPS and len(words) == 1:
            continue
        command = " ".join(["companion", *words[: 2 if words[0] in GROUPS else 1]])
        yield command
        for before, word in pairwise(words):
            if flag := re.match(r"\[?(--[a-z-]+)", word):
                yield f"{command} {flag[1]}"
            elif LISTED.get(f"{command} {before}", "").startswith("value"):
                continue
            elif key := re.match(r"([a-z_.]+)=", word):
                yield f"key {key[1]}"


def outside_the_surface(text, code):
    names = {name for name in python_used(text, code) if not is_public(name)}
    usual = ("--help", "key key")
    return names | {
        use for use in commands_used(text) if use not in LISTED and not use.endswith(usual)
    }


@pytest.mark.parametrize("path", [*PAGES, *LESSONS], ids=lambda path: path.name)
def test_the_book_uses_only_the_public_surface(path):
    assert outside_the_surface(*read(path)) - LOOKS_INSIDE.get(path.name, set()) == set()


@pytest.mark.parametrize(
    ("text", "code", "outside"),
    [
        ("", "from companion.files import digest", "companion.files.digest"),
        ("", "import companion.jsonl", "companion.jsonl"),
        ("", "from companion import model as m\nm.folder.INDEX", "companion.model.folder.INDEX"),
        ("Call `companion.hub.base_of`.", "", "companion.hub.base_of"),
        ("companion fly runs/a", "", "companion fly"),
        ("companion data polish a.txt", "", "companion data polish"),
        ("Run `companion data pack a.txt --fast`.", "", "companion data pack --fast"),
        ("companion train tiny \\\n  model.width=3 --out a", "", "key model.width"),
    ],
)
def test_a_use_of_something_private_is_found(text, code, outside):
    assert outside in outside_the_surface(text, code)
