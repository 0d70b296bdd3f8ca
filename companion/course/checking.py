"""The two calls that a lesson makes for each exercise, and the card that the learner reads."""

from functools import partial
from typing import Any

from companion.course.exercise import Exercise, find_exercise
from companion.course.judging import Verdict, cases_of, judge, leans_on
from companion.course.markup import Html, paragraph, publish, stack
from companion.course.mine import my_llama
from companion.course.mine.keeping import PARTS, handed_out, is_the_courses, keep
from companion.course.mine.progress import changing_record, work_folder
from companion.errors import CompanionError
from companion.model import llama

RESULT_KEY = "companion_check"  # in an output's metadata, where `companion check` reads it
GOES_ON = "Until it passes, the lesson goes on with the course's version."
BORROWED = (
    "This gives the right result by running the course's own version, so it is not yours yet. "
    "Write the steps yourself."
)

_solutions: dict[str, list[Any]] = {}
stand_ins: list[Any] = []  # the references that `check` has handed out in place of an answer


def check(name: str, answer: Any) -> Any:
    """Check a learner's function or class, and show what was found.

    Returns `answer` if it passed and the course's version if not, so the lesson can go on.
    """
    exercise = find_exercise(name)
    ours = [exercise.reference, *_solutions.get(name, []), *_stand_in_for(name)]
    if answer is None:
        verdict = Verdict("not attempted", ("Nothing has this name yet.",))
    elif any(answer is one for one in ours) or _comes_from_the_course(answer):
        verdict = Verdict("not attempted", ("This is the course's own version, not yours.",))
    else:
        verdict = judge(exercise, answer)
    if verdict.status == "passed" and leans_on(exercise, answer, ours):
        verdict = Verdict("not attempted", (BORROWED,))
    result = {
        "exercise": name,
        "status": verdict.status,
        "diagnosis": "\n".join(piece.text for piece in _findings(verdict)),
    }
    publish(_card(exercise, verdict, _record(name, answer, verdict)), {RESULT_KEY: result})
    if verdict.status != "passed":
        answer = exercise.reference
        stand_ins.append(answer)
    if name in PARTS:
        handed_out.append((answer, PARTS[name]))
    return answer


def _comes_from_the_course(answer: Any) -> bool:
    """Such as another exercise's fallback, or one of ours inside a wrapper that adds nothing."""
    while isinstance(answer, partial):
        answer = answer.func
    return is_the_courses(answer) or str(getattr(answer, "__module__", "")).startswith("companion.")


def _stand_in_for(name: str) -> list[Any]:
    """The course's other versions of this part of the model: in llama.py and in my_llama.py."""
    if name not in PARTS:
        return []
    part = PARTS[name]
    given = [thing for thing, each in handed_out if each == part and is_the_courses(thing)]
    return given + [getattr(module, part) for module in (llama, my_llama) if hasattr(module, part)]


def _record(name: str, answer: Any, verdict: Verdict) -> str:
    """Note the result, and keep a part of the model. Return what the reader should know of that."""
    if verdict.status == "not attempted":
        return ""
    try:
        with changing_record(work_folder()) as record:
            if record["exercises"].get(name) != "passed":  # an experiment takes nothing away
                record["exercises"][name] = verdict.status
        return keep(name, answer) if verdict.status == "passed" and name in PARTS else ""
    except (OSError, CompanionError) as error:
        return f"Your progress could not be saved: {error}"


def check_solution(name: str, solution: Any) -> None:
    """Put a lesson's printed solution through the same check. Silent, unless it fails."""
    verdict = judge(find_exercise(name), solution)
    if verdict.status != "passed":
        findings = "\n".join(piece.text for piece in _findings(verdict))
        raise AssertionError(f"The solution to {name}: {verdict.status}.\n{findings}")
    _solutions.setdefault(name, []).append(solution)


def _findings(verdict: Verdict) -> list[Html]:
    pieces = [paragraph(diagnosis) for diagnosis in verdict.diagnoses]
    if case := verdict.case:
        if verdict.crash:
            pieces.append(verdict.crash.draw(case.axes))
        sizes = ", ".join(f"{letter}={size}" for letter, size in case.axes.items())
        tried = f"Tried on {case.about}" + (f" ({sizes})." if sizes else ".")
        pieces.append(paragraph(f"{tried} {verdict.evidence}".strip(), "llama-quiet"))
    return pieces


def _card(exercise: Exercise, verdict: Verdict, kept: str) -> Html:
    if verdict.status == "passed":
        heading = "✓ Passed"
        note = f"Right on all {len(cases_of(exercise))} cases. The lesson goes on with yours."
    elif verdict.status == "failed":
        heading, note = "✗ Not yet", GOES_ON
    else:
        heading = "○ Not attempted"
        note = f"Write your code in the cell above, and run both cells. {GOES_ON}"
    title = paragraph(f"{heading}: {exercise.title}", "llama-title")
    pieces = [title, *_findings(verdict), paragraph(f"{note} {kept}".strip(), "llama-quiet")]
    return stack(pieces, f"llama-card llama-{verdict.status.replace(' ', '-')}")
