"""The reference pages' Markdown, made from the code so that it cannot fall behind."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml

from tools import surface

EXAMPLES = Path(__file__).with_name("examples.yaml")
VALUES = {int: "N", float: "X", str: "TEXT"}  # what follows an option, if it is not a path
# For the public names that have no docstring.
ABOUT = {
    "AXIS_COLORS": "The colour of each axis letter.",
    "BYTE_OF": "The byte that each character stands for, in a byte-level `tokenizer.json`.",
    "COLORS": "The book's palette, by name.",
    "Chain": "Runs commands one after another, in a process that outlives the notebook.",
    "Completion": "What `generate` wrote, and [why it ended](using.md#generating).",
    "Evaluation": "The [scores](evaluating.md) of a set of questions, and a record of each item.",
    "GPUS": "The GPUs that `plan` can estimate for, by name.",
    "IGNORE": "The target of a position that is not trained on.",
    "LR": "The example's learning rate.",
    "Message": "The type of one turn: a mapping with `role` and `content`.",
    "Question": "A question about a story, which can mark any reply.",
    "RealModel": "What `real_model` returns.",
    "Recipe": "Every setting of a run. Each [recipe key](recipes.md) is an attribute.",
    "RunFolder": "The paths inside [a run's folder](training.md#the-run-folder).",
    "STEPS": "How many steps the example takes.",
    "Story": "A synthetic story, with its questions.",
    "Swap": "What `swap` returns.",
    "TORCHRUN_WORKS": "Whether `torchrun` can start ranks on this system.",
    "Trace": "What `trace` returns.",
    "as_text": "A plan, as `companion plan` prints it.",
    "builtin_recipes": "The names of the [built-in recipes](training.md#recipes).",
    "describe": "A device's name, for people to read.",
    "example_model": "The small model whose memory the lesson on ZeRO counts.",
}


def recipe_keys() -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, field in surface.recipe_keys().items():
        default = "required" if field.is_required() else _value(field.default)
        yield f"| `{key}` | {default} | {' '.join((field.description or '').split())} |"


def _value(default: Any) -> str:
    return "" if default in (None, "") else f"`{str(default).lower()}`"


def commands() -> Iterator[str]:
    found = surface.commands()
    yield "| Command | Does |\n|---|---|"
    for words, command in found.items():
        name, summary = words.removeprefix("companion "), command.help.partition("\n\n")[0]
        yield f"| [{name}](#{name.replace(' ', '-')}) | {_plain(summary)} |"
    for words, command in found.items():
        yield f"\n## {words.removeprefix('companion ')}\n\n{_plain(command.help)}\n"
        if example := examples().get(words.removeprefix("companion ")):
            yield f"```bash\n{example}```\n"
        yield from _flags(words, command)


def examples() -> dict[str, str]:
    """The lines of shell that show each command at work."""
    return yaml.safe_load(EXAMPLES.read_bytes())


def _flags(words: str, command: Any) -> Iterator[str]:
    """A command's usage line, and the table of its arguments and options."""
    usage, rows = [words], []
    for flag, annotation in surface.flags(command, "argument"):
        name = (flag.metavar or flag.name.upper()).strip("[].")
        rows.append(_row(name, flag, annotation))
        name += "..." if flag.nargs < 0 else ""
        usage.append(name if flag.required else f"[{name}]")
    options = surface.flags(command, "option")
    for flag, annotation in options:
        name = ", ".join([*flag.opts, *flag.secondary_opts])
        if not flag.is_flag:
            name += f" {_placeholder(flag, annotation)}"
        rows.append(_row(name, flag, annotation))
        if flag.required:
            usage.append(name)
    if not all(flag.required for flag, _ in options):
        usage.append("[OPTIONS]")
    yield f"In general: `{' '.join(usage)}`\n"  # not a block, which would offer to be copied
    if rows:
        yield from ("| Give | Default | Meaning |\n|---|---|---|", *rows)


def _placeholder(flag: Any, annotation: Any) -> str:
    if surface.choices(annotation):
        return "NAME"
    while get_args(annotation):  # from `list[str] | None` to `str`
        annotation = get_args(annotation)[0]
    return flag.metavar or VALUES.get(annotation, "PATH")


def _row(name: str, flag: Any, annotation: Any) -> str:
    default = "required" if flag.required else _value(flag.default)
    meaning = _plain(flag.help)
    if isinstance(flag.default, bool):
        default = "on" if flag.default else ""
    elif choices := surface.choices(annotation):
        meaning += f" One of {', '.join(map(_value, choices))}."
    if flag.multiple and "repeated" not in meaning:
        meaning += " Can be repeated."
    return f"| `{name}` | {default} | {meaning} |"


def _plain(help: str) -> str:
    """Help is written for a terminal. Only its backticks are Markdown."""
    pieces = " ".join(help.split()).split("`")
    for i in range(0, len(pieces), 2):
        pieces[i] = re.sub(r"(--[a-z][a-z-]*)", r"`\1`", re.sub(r"([*_$<|\[])", r"\\\1", pieces[i]))
    return "`".join(pieces)


def python_api() -> Iterator[str]:
    text = surface.LIST.read_text(encoding="utf-8")
    listed = surface.entries(text)
    first_seen: dict[tuple[str, int], str] = {}
    for topic, lines in re.findall(r"(?m)^# (.*)\n((?:companion\..*\n)+)", text):
        yield f"## {topic}\n"
        heading = ""
        for name in surface.entries(lines):
            module, _, last = name.rpartition(".")
            if surface.is_class(module):  # a member is shown with its class
                continue
            if module != heading:
                heading = module
                yield f"### {module}\n"
            home = first_seen.setdefault((last, id(surface.find(name))), name)
            if home == name:
                yield from _entry(name, listed)
            else:
                yield f"{{py:obj}}`~{home}` can be imported from here too.\n"


def description(name: str) -> str:
    return ABOUT.get(name.rpartition(".")[2]) or _docstring(surface.find(name))


def _docstring(thing: Any) -> str:
    """Its own: not one that it inherits, nor the signature that a dataclass gives itself."""
    if inspect.isclass(thing):
        text = vars(thing).get("__doc__") or ""
        return "" if text.startswith(f"{thing.__name__}(") else inspect.cleandoc(text)
    has_one = inspect.isroutine(thing) or inspect.isdatadescriptor(thing)
    return inspect.cleandoc(thing.__doc__ or "") if has_one else ""


def _entry(name: str, listed: dict[str, str]) -> Iterator[str]:
    module, _, last = name.rpartition(".")
    thing = surface.find(name)
    kind = "class" if inspect.isclass(thing) else "function" if listed[name] else "data"
    call = _signature(thing) if listed[name] else ""
    yield f"::::{{py:{kind}}} {last}{call}\n:module: {module}\n"
    yield f"{description(name)}\n"

    bare, described = [], []
    members = [member for member in listed if member.rpartition(".")[0] == name]
    for member in members if kind == "class" else []:
        key, value = member.rpartition(".")[2], surface.find(member)
        if listed[member]:
            described.append(f":::{{py:method}} {key}{_signature(value)}\n\n{_docstring(value)}")
        elif _docstring(value):
            described.append(f":::{{py:attribute}} {key}\n\n{_docstring(value)}")
        else:
            bare.append(f"`{key}`")
    if bare:
        yield f"Attributes: {', '.join(bare)}.\n"
    yield from (f"{text}\n:::\n" for text in described)
    yield "::::\n"


def _signature(thing: Any) -> str:
    """With `Path` for `pathlib.Path`, and so on."""
    found = surface.signature(thing)

    def short(annotation: Any) -> Any:
        if annotation is inspect.Signature.empty:
            return annotation
        text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
        if "matplotlib.axes" in text:  # a bare `Axes` would link to ours
            return surface.Code("matplotlib.axes.Axes")
        text = re.sub(r"\b(?:[a-z_]\w*\.)+(?!dtype|device)(?=[A-Za-z])", "", text)
        return surface.Code(re.sub(r"^Optional\[(.*)\]$", r"\1 | None", text))

    parameters = [p.replace(annotation=short(p.annotation)) for p in found.parameters.values()]
    returned = found.empty if inspect.isclass(thing) else short(found.return_annotation)
    return str(found.replace(parameters=parameters, return_annotation=returned))


# A page holds one of these comments, and gets the text in its place.
PLACES = {
    "<!-- recipe keys -->": recipe_keys,
    "<!-- commands -->": commands,
    "<!-- python api -->": python_api,
}


def fill(page: str) -> str:
    for place, lines in PLACES.items():
        if place in page:
            page = page.replace(place, "\n".join(lines()))
    return page
