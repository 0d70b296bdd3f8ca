"""Keep a passing answer in `my_llama.py`, and never overwrite what the reader has edited there."""

import ast
import linecache
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from companion.course.exercise import find_exercise
from companion.course.judging import judge
from companion.course.mine.copying import CannotCopy, copy_source
from companion.course.mine.progress import changing_record, read_record, work_folder
from companion.errors import CompanionError, first_line
from companion.files import digest, write_text

TEMPLATE = Path(__file__).with_name("my_llama.py")
HEADING = re.compile(r"^# ---- (\w+):.*\n", re.MULTILINE)
# For each exercise whose answer is kept, its name in the file.
PARTS = {
    exercise: part
    for part, exercise in re.findall(r"# ---- (\w+): .* pass (\S+)", TEMPLATE.read_text("utf-8"))
}

handed_out: list[tuple[Any, str]] = []  # what lessons were given to go on with, and as which part
_stand_ins: list[Any] = []  # those of them that came from the file, and are still the course's


def sections(text: str) -> dict[str, str]:
    """Each part's code, by its name."""
    _, *pieces = HEADING.split(text)
    return {name: code.strip() for name, code in zip(pieces[::2], pieces[1::2], strict=True)}


def is_the_courses(part: Any) -> bool:
    return any(part is each for each in _stand_ins)


def hand_out(module: ModuleType, whose: dict[str, str]) -> None:
    """Note that a lesson has been given the parts of this file."""
    for part, owner in whose.items():
        if hasattr(module, part):
            handed_out.append((getattr(module, part), part))
            if owner == "the course's":
                _stand_ins.append(getattr(module, part))


def text_of(file: Path) -> str:
    try:
        return (file if file.exists() else TEMPLATE).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CompanionError(f"{file} is not UTF-8. Save it as that.") from None


def owners(folder: Path) -> dict[str, str]:
    """Whose each part is: "yours", "edited" by hand, or "the course's"."""
    now, ours = sections(text_of(folder / TEMPLATE.name)), sections(text_of(TEMPLATE))
    written = read_record(folder)["parts"]
    found = {}
    for part in PARTS.values():
        code = now.get(part)
        if code == ours[part] or written.get(part) == ["the course's", digest(code)]:
            found[part] = "the course's"
        else:
            found[part] = "yours" if written.get(part) == ["yours", digest(code)] else "edited"
    return found


def run_file(text: str, file: Path) -> ModuleType:
    """Run this text as if it were the file's. Tracebacks and shape traces show its own lines."""
    module = ModuleType("my_llama")
    name = str(file) if file == TEMPLATE else f"{file.parent}/{digest(text)[:6]}:{file.name}"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec", dont_inherit=True), vars(module))
    return module


def keep(exercise: str, answer: Any) -> str:
    """Put an answer that has passed into the file. Return a sentence about what happened."""
    part, folder = PARTS[exercise], work_folder()
    file = folder / TEMPLATE.name
    with changing_record(folder) as record:
        text = text_of(file)
        if part not in sections(text):
            return f"Not kept: {file} has no line that starts with `# ---- {part}:`."
        if owners(folder)[part] == "edited" and sections(text)[part]:
            return (
                f"You have edited `{part}` in {file}, so it stays as it is there. To keep this "
                "answer instead, delete the code under its heading and run this cell again."
            )
        try:
            code = _as_a_part(answer, part, _with_part(text, exercise, ""), file)
            new_text = _with_part(text, exercise, code)
            copy = getattr(run_file(new_text, file), part)
            if judge(find_exercise(exercise), copy).status != "passed":
                raise CannotCopy("it no longer passes there. Have you edited a part that it uses?")
        except CannotCopy as reason:
            return f"Not kept in {file}, because {str(reason).rstrip('.')}."
        except Exception as error:  # the reader may have left any mistake in the file
            return f"Not kept, because {file} raises {type(error).__name__}: {first_line(error)}"
        if not file.exists():  # so that a later release knows these for the course's
            record["parts"] = {n: ["the course's", digest(c)] for n, c in sections(text).items()}
        write_text(file, new_text)
        record["parts"][part] = ["yours", digest(code.strip())]
    return f"Kept as `{part}` in {file}."


def _with_part(text: str, exercise: str, code: str) -> str:
    part = PARTS[exercise]
    heading = next(found for found in HEADING.finditer(text) if found[1] == part)
    following = HEADING.search(text, heading.end())
    rest = text[following.start() :] if following else ""
    return f"{text[: heading.start()]}# ---- {part}: yours, from {exercise}\n\n\n{code}\n\n{rest}"


def _as_a_part(answer: Any, part: str, rest_of_the_file: str, file: Path) -> str:
    """The answer's code, calling the file's other parts in place of the notebook's."""
    opening = vars(run_file(HEADING.split(rest_of_the_file)[0], file))  # its imports

    def known_as(name: str, value: Any) -> str | None:
        given_as = next((each for given, each in reversed(handed_out) if given is value), None)
        if given_as and given_as != part:
            return given_as
        is_a_part = name in PARTS.values() and name != part and callable(value)
        if is_a_part and not getattr(value, "__module__", "").startswith("torch"):
            return name
        return name if opening.get(name) is value else None

    # Two parts may import the same thing, but `math.sqrt` must not displace another's `torch.sqrt`.
    taken = dict(opening)
    for statement in ast.parse(rest_of_the_file).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), taken)
        taken[getattr(statement, "name", "")] = None
        taken |= {getattr(target, "id", ""): None for target in getattr(statement, "targets", [])}
    return copy_source(answer, part, known_as, taken)
