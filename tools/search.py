"""The Sphinx extension that gives the book a search by section, in place of Sphinx's own.

It writes every section's words into one classic script, which a page that is opened as a file may
load too. `book/_static/search.js` loads that when someone searches, and does the ranking.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes  # type: ignore[import-untyped]
from sphinx import addnodes
from sphinx.application import Sphinx

from companion.files import write_text

INDEX = "_static/search-index.js"
# A section, or one function or class of the Python reference.
PLACES = (nodes.section, addnodes.desc)
REFERENCE_WEIGHT = 0.8  # so that "attention" leads to the lesson before the class
NOT_WORDS = (nodes.raw, nodes.math, nodes.math_block, nodes.comment, nodes.system_message)
# What a lesson printed is mostly numbers and stories, and an excerpt must not give away a solution.
LEFT_OUT = {"cell_output", "tag_solution", "tag_hide-input"}


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", turn_off_sphinx_search)
    app.connect("doctree-read", remember_sections)
    app.connect("html-collect-pages", search_page)
    app.connect("build-finished", write_index)
    app.add_js_file("search.js", loading_method="defer")
    app.config.templates_path.append(str(Path(__file__).with_name("templates")))
    return {"env_version": 2, "parallel_read_safe": False, "parallel_write_safe": True}


def turn_off_sphinx_search(app: Sphinx) -> None:
    vars(app.builder)["search"] = False


def search_page(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    """So that `search.html?q=...` is an address to link to."""
    body = '<h1>Search</h1><p><button class="btn search-button__button">Search the book</button>'
    yield "search", {"title": "Search", "body": body}, "page.html"


def remember_sections(app: Sphinx, page: nodes.document) -> None:
    # Sphinx saves `env` between builds, and reads only the pages that have changed.
    saved = vars(app.env).setdefault("search_sections", {})
    saved[app.env.docname] = list(sections(page))


def sections(page: nodes.document) -> Iterator[dict[str, Any]]:
    for place in page.findall(nodes.Element):
        if not isinstance(place, PLACES):
            continue
        heading, *rest = place.children
        if isinstance(place, nodes.section):
            anchors, title, weight = place["ids"], heading.astext(), 1.0
        else:
            assert isinstance(heading, nodes.Element)
            anchors, title, weight = heading["ids"], heading["fullname"], REFERENCE_WEIGHT
        if anchors:
            text = " ".join("".join(map(_words, rest)).split())
            yield {"anchor": anchors[0], "heading": title, "text": text, "weight": weight}


def _words(node: nodes.Node) -> str:
    """The text of a part of a section, without the sections inside it."""
    if not isinstance(node, nodes.Element):
        return node.astext()
    if isinstance(node, PLACES + NOT_WORDS) or LEFT_OUT & set(node["classes"]):
        return " "
    inside = "".join(map(_words, node.children))
    return inside if isinstance(node, nodes.Inline) else f"{inside} "


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is not None or app.builder.format != "html":
        return
    index = [
        {"page": app.env.titles[name].astext(), "file": app.builder.get_target_uri(name)} | section
        for name in sorted(app.env.found_docs)
        for section in vars(app.env)["search_sections"].get(name, [])
    ]
    script = f"window.bookSections = {json.dumps(index, ensure_ascii=False)};\n"
    write_text(Path(app.outdir, INDEX), script)
