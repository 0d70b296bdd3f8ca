"""Hold the code to `surface.txt`, the list of what is public: `python -m tools.surface`.

That adds new arguments, commands, flags, recipe keys and recipes to the list. If anything in it
has gone, or could now break a program, it names that and writes nothing.
"""

import ast
import dataclasses
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo
from typer.main import get_command

from companion.cli import app
from companion.recipe import builtin_recipes
from companion.recipe.schema import SECTIONS, Recipe
from tools.bootstrap.arguments import COMMANDS

LIST = Path(__file__).with_suffix(".txt")
FOUND = "\n# Commands, recipe keys and recipes, which are found by themselves\n"


def entries(text: str) -> dict[str, str]:
    """The list's lines, as {name: what it takes}."""
    return dict(re.findall(r"(?m)^([^#\n].*?)(?:: (.*))?$", text))


def is_class(name: str) -> bool:
    return name.rpartition(".")[2][0].isupper()


def find(name: str) -> Any:
    """What a dotted name stands for. An attribute that only instances have gives None."""
    owner, _, last = name.rpartition(".")
    if not is_class(owner):
        return getattr(import_module(owner), last)
    bases = find(owner).__mro__
    steps = [step for base in bases[:-1] for step in _steps(base.__init__)]
    fields = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    fields += [field for base in bases for field in inspect.get_annotations(base)]
    return getattr(bases[0], last, None) if last in fields else getattr(bases[0], last)


def _steps(function: Any) -> list[dis.Instruction]:
    return list(dis.get_instructions(function)) if inspect.isfunction(function) else []


def signature(thing: Any) -> inspect.Signature:
    """Without `self`, and with each default as a person would write it."""
    found = inspect.signature(thing)
    defaults = {name: p.default for name, p in found.parameters.items() if name != "self"}
    for field in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
        if field.name in defaults and callable(field.default_factory):
            defaults[field.name] = field.default_factory()
    written = [found.parameters[n].replace(default=_as_written(d)) for n, d in defaults.items()]
    return found.replace(parameters=written)


class Code(str):
    """Text that a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _as_written(default: Any) -> Any:
    """The usual `repr` has a function's address, and every field that a dataclass has so far."""
    if inspect.isfunction(default):
        return Code("...")
    if dataclasses.is_dataclass(default) and not inspect.isclass(default):
        fields = [f for f in dataclasses.fields(default) if getattr(default, f.name) != f.default]
        given = ", ".join(f"{field.name}={getattr(default, field.name)!r}" for field in fields)
        return Code(f"{type(default).__name__}({given})")
    return default


def commands(words: str = "companion", command: Any = None) -> dict[str, Any]:
    """Each of Typer's commands, under the words that run it."""
    command = command or get_command(app)
    if not hasattr(command, "commands"):
        return {words: command}
    found: dict[str, Any] = {}
    for name, child in command.commands.items():
        found |= commands(f"{words} {name}", child)
    return found


def flags(command: Any, kind: str) -> list[tuple[Any, Any]]:
    """A command's parameters of one kind, "argument" or "option", each with its type."""
    types = get_type_hints(inspect.unwrap(command.callback))
    return [(p, types[p.name]) for p in command.params if p.param_type_name == kind]


def choices(annotation: Any) -> list[Any]:
    """The values that a type names one by one."""
    if annotation is bool:
        return [False, True]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def recipe_keys() -> dict[str, FieldInfo]:
    keys = {key: field for key, field in Recipe.model_fields.items() if key not in SECTIONS}
    for name, section in SECTIONS.items():
        keys |= {f"{name}.{key}": field for key, field in section.model_fields.items()}
    return keys


def current(listed: str) -> str:
    """The list as the code has it now."""
    python = map(_python_line, listed.partition(FOUND)[0].splitlines())
    found = [*_command_lines()]
    for key, field in recipe_keys().items():
        found.append(f"key {key}: {_takes(field.is_required(), field.default, field.annotation)}")
    found += [f"recipe {name}" for name in builtin_recipes()]
    return "\n".join(python) + "\n" + FOUND + "\n".join(found) + "\n"


def _python_line(line: str) -> str:
    """Empty if the name has gone. Types are left out, as each Python spells them its own way."""
    name, _, arguments = line.partition(": ")
    if line.startswith("torchrun -m "):
        return line if find_spec(line.split()[-1]) else ""
    if not line.startswith("companion."):
        return line
    try:
        thing = find(name)
    except (ImportError, AttributeError):
        return ""
    if not callable(thing) or not (arguments or inspect.isroutine(thing)):
        return name
    untyped = [p.replace(annotation=p.empty) for p in signature(thing).parameters.values()]
    return f"{name}: {inspect.Signature(untyped)}"


def _command_lines() -> Iterator[str]:
    def line(name: str, kind: str, flag: Any, annotation: Any) -> str:
        takes = _takes(flag.required, flag.default, None if kind == "switch" else annotation)
        return f"{name}: {kind}; {takes}" + ("; repeats" if flag.multiple or flag.nargs < 0 else "")

    for words, command in commands().items():
        yield words
        for place, (flag, annotation) in enumerate(flags(command, "argument"), start=1):
            kind = (flag.metavar or flag.name.upper()).strip("[].")
            yield line(f"{words} argument {place}", kind, flag, annotation)
        for flag, annotation in flags(command, "option"):
            kind = "switch" if flag.is_flag else "value"
            for spelling in (*flag.opts, *flag.secondary_opts):
                yield line(f"{words} {spelling}", kind, flag, annotation)
    for name, (_, option, _) in COMMANDS.items():
        yield from (f"python run.py {name}", f"python run.py {name} {option}")


def _takes(required: bool, default: Any, annotation: Any) -> str:
    text = "required" if required else f"default {default!r}"
    named = " ".join(map(str, choices(annotation)))
    return f"{text}; one of {named}" if named else text


def broken(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """What a program that was written for the old entries could trip over."""
    faults = [f"{name} has gone" for name in old if name not in new]
    for name, detail in new.items():
        allows, demands = _terms(detail)
        if old.get(name):
            allowed, demanded = _terms(old[name])
            if allowed - allows or demands - demanded:
                faults.append(f"{name} was `{old[name]}`, and is now `{detail}`")
        elif "required" in demands:
            command = re.split(" --| argument ", name)[0]
            if name.startswith("key ") or command in old:
                faults.append(f"{name} is new and required")
    return faults


def _terms(detail: str) -> tuple[set[Any], set[str]]:
    """What an entry allows a program, which may only grow, and what it demands, which may not."""
    if not detail.startswith("("):
        facts = set(re.sub(r"one of [^;]*", "one of", detail).split("; "))
        demands = facts & {"required", "one of"}
        named = detail.partition("one of ")[2].partition(";")[0].split()
        return (facts - demands) | {("choice", choice) for choice in named}, demands
    function: Any = ast.parse(f"def f{detail}: pass").body[0]
    found = function.args
    places = [argument.arg for argument in found.posonlyargs + found.args]
    names = places + [argument.arg for argument in found.kwonlyargs]
    values = [None] * (len(places) - len(found.defaults)) + found.defaults + found.kw_defaults
    defaults = {n: ast.unparse(v) for n, v in zip(names, values, strict=True) if v}
    allows = {"()", *names[len(found.posonlyargs) :], *enumerate(places), *defaults.items()}
    if found.vararg:
        allows.add((len(places), "*"))
    if found.kwarg:
        allows.add("**")
    return allows, set(names) - set(defaults)


def update(path: Path, text: str) -> None:
    if faults := broken(entries(path.read_text(encoding="utf-8")), entries(text)):
        sys.exit(
            "\n".join(faults) + f"\n\n{path.name} is unchanged. Put these back as they were. If "
            "one has never been in a release, delete its line by hand and run this again."
        )
    path.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    update(LIST, current(LIST.read_text(encoding="utf-8")))
