"""What is public is what `tools/surface.txt` lists, and the reference shows all of it."""

import re
from pathlib import Path

import pytest

from tools import reference, surface

ROOT = Path(__file__).parents[1]
TEXT = surface.LIST.read_text(encoding="utf-8")
LISTED = surface.entries(TEXT)


def faults():
    return surface.broken(LISTED, surface.entries(surface.current(TEXT)))


def test_the_surface_is_as_listed():
    assert faults() == []
    now = surface.entries(surface.current(TEXT))
    assert now == LISTED, "If the additions are to last, run: python -m tools.surface"


@pytest.mark.parametrize(
    ("target", "value", "fault"),
    [
        ("companion.hub.find_model", lambda: None, "companion.hub.find_model was"),
        (
            "companion.model.Llama.__init__",
            lambda self, config: None,
            "companion.model.Llama.lm_head has gone",
        ),
        ("companion.cli.app.registered_groups", [], "companion data pack --out has gone"),
        ("tools.surface.SECTIONS", {}, "key lora.rank has gone"),
        ("tools.surface.builtin_recipes", list, "recipe tiny has gone"),
    ],
)
def test_a_loss_in_the_code_is_found(monkeypatch, target, value, fault):
    monkeypatch.setattr(target, value)
    assert any(found.startswith(fault) for found in faults())


def test_every_public_name_and_flag_is_described():
    names = [name for name in LISTED if name.startswith("companion.")]
    names = [name for name in names if not surface.is_class(name.rpartition(".")[0])]
    assert [name for name in names if not reference.description(name)] == []
    assert [key for key, field in surface.recipe_keys().items() if not field.description] == []
    for words, command in surface.commands().items():
        assert command.help and all(flag.help for flag in command.params), words


def test_the_reference_shows_everything_that_is_listed():
    pages = {
        name: reference.fill((ROOT / "book" / f"{name}.md").read_text(encoding="utf-8"))
        for name in ("api", "commands", "recipes")
    }
    for entry in LISTED:
        if entry.startswith("companion."):
            assert re.search(rf"[ `.]{entry.rpartition('.')[2]}[(`\n]", pages["api"]), entry
        elif entry.startswith("key "):
            assert f"| `{entry.removeprefix('key ')}` |" in pages["recipes"]
        elif match := re.fullmatch(r"companion (.+) (--.+)", entry):
            section = pages["commands"].split(f"\n## {match[1]}\n")[1].split("\n## ")[0]
            assert re.search(rf"\| `[^`]*{match[2]}[ `,]", section), entry


@pytest.mark.parametrize(
    ("old", "wider", "narrower"),
    [
        ("f: (a, b=1)", "f: (a, b=1, c=2)", "f: (a, c=2, b=1)"),
        ("f: (a, b=1)", "f: (a=0, b=1)", "f: (a, b=2)"),
        ("f: (a, b=1)", "f: (a, b=1, *, c=2)", "f: (a, b=1, *, c)"),
        ("f: (a, *, b=1)", "f: (a, b=1)", "f: (a, *, c=1)"),
        ("f: (a, *b)", "f: (a, *b, c=1)", "f: (a, c=1, *b)"),
        ("f: (a, **b)", "f: (a, c=1, **b)", "f: (a)"),
        ("f: ()", "f: ()\ng: (a)", "g: ()"),
        ("key a: required", "key a: default 1", "key a: required\nkey b: required"),
        ("key a: default 1", "key a: default 1\nkey b: default 2", "key a: default 2"),
        ("key a: default 1", "key a: default 1", "key a: default 1; one of 1 2"),
        (
            "c --a: required; one of x y",
            "c --a: required; one of x y z",
            "c --a: required; one of x",
        ),
        ("c --a: value; required; repeats", "c --a: value; default None; repeats", "c --a: value"),
        ("c", "c\nd\nd --a: value; required", "c\nc --a: value; required"),
    ],
)
def test_updating_the_list_can_only_widen_it(tmp_path, old, wider, narrower):
    path = tmp_path / "surface.txt"
    path.write_text(old)
    with pytest.raises(SystemExit, match="is unchanged"):
        surface.update(path, narrower)
    assert path.read_text() == old
    surface.update(path, wider)
    assert path.read_text() == wider
