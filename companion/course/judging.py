"""Decide whether an answer is right and, if it is not, find the most exact thing to say."""

import copy
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations, islice, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from companion.course.comparing import brief, first_difference, same, wrong_form, wrong_pattern
from companion.course.crashes import Crash
from companion.course.exercise import Case, Exercise, Property, Slips
from companion.course.source import is_learners, is_ours, stray_variables
from companion.course.trials import (
    Outcome,
    build,
    guarded,
    repeatable,
    run,
    run_backward,
    run_flawed,
)
from companion.course.weights import WrongParameters

MOST_SLIPS_AT_ONCE = 3
MOST_COMBINATIONS = 700
UNNAMED = "This is not a mistake that the check knows. Work the case below through by hand."
UNFINISHED = "Your code calls `{}`, which is not finished: its line {} still raises an error."
STRAY = (
    "Your code reads `{}`, which is left over from another cell and knows nothing of this input. "
    "Work it out from the arguments."
)

Status = Literal["passed", "failed", "not attempted"]


@dataclass(frozen=True)
class Verdict:
    status: Status
    diagnoses: tuple[str, ...] = ()
    case: Case | None = None  # where it first went wrong
    evidence: str = ""
    crash: Crash | None = None


def cases_of(exercise: Exercise) -> list[Case]:
    with repeatable():
        return list(exercise.cases())


def judge(exercise: Exercise, answer: Any) -> Verdict:
    if exercise.is_module and not (isinstance(answer, type) and issubclass(answer, nn.Module)):
        return _failed("Give the check the class itself, and derive it from `nn.Module`.")
    if not callable(answer):
        return _failed("Give the check the function itself, with no brackets after its name.")
    cases = cases_of(exercise)
    try:
        return (
            _judge_values(exercise, answer, cases)
            or _judge_properties(exercise, answer, cases)
            or _judge_gradients(exercise, answer, cases)
            or _judge_start(exercise, answer, cases[0])
            or Verdict("passed")
        )
    except WrongParameters as error:
        if _is_stub(exercise, answer, cases[0]):
            return Verdict("not attempted")
        return _failed(str(error))


def leans_on(exercise: Exercise, answer: Any, ours: list[Any]) -> bool:
    """Whether the answer has one of `ours` do the work, by calling it or by inheriting from it."""
    methods = {code for one in ours for code in _codes_of(one)}
    bases = getattr(answer, "__mro__", ())
    if any(one in bases for one in ours) and not _codes_of(answer):
        return True
    called = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in methods:
            callers = (caller.f_code for caller, _ in traceback.walk_stack(frame.f_back))
            inside = takewhile(lambda code: code is not run.__code__, callers)
            called.append(any(is_learners(code.co_filename) for code in inside))

    before, case = sys.getprofile(), cases_of(exercise)[0]
    sys.setprofile(watch)
    try:
        run(exercise, answer, case)
    finally:
        sys.setprofile(before)
    return any(called)


def _codes_of(thing: Any) -> list[CodeType]:
    """The code of a function, or of a class's own methods but for `__init__`. Not a library's."""
    thing = thing.func if isinstance(thing, partial) else thing
    members = vars(thing).items() if isinstance(thing, type) else [("", thing)]
    functions = [inspect.unwrap(m) for name, m in members if name != "__init__" and callable(m)]
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    return [code for code in codes if is_ours(code.co_filename) or is_learners(code.co_filename)]


def _failed(diagnosis: str, case: Case | None = None, crash: Crash | None = None) -> Verdict:
    return Verdict("failed", (diagnosis,), case, crash=crash)


def _is_stub(exercise: Exercise, answer: Any, case: Case) -> bool:
    """For a module with no parameters yet, whose `forward` alone says that it is a stub."""
    module = answer(*copy.deepcopy(case.init))
    args = copy.deepcopy(list(case.args.values()))
    crash = guarded(exercise, lambda: Outcome(exercise.observe(module, *args))).crash
    return crash is not None and crash.is_stub


def _is_in_a_helper(crash: Crash, answer: Any) -> bool:
    """Whether it happened in another function than the answer, or than one of its methods."""
    own = getattr(answer, "__mro__", [answer])
    names = [getattr(each, "__qualname__", "") for each in own]
    return crash.depth > 1 and not any(f"{crash.full_name}.".startswith(f"{n}.") for n in names)


def same_outcome(got: Outcome, other: Outcome, case: Case) -> bool:
    if got.crash or other.crash:
        return bool(got.crash and other.crash and got.crash.error == other.crash.error)
    return same(got.value, other.value, case.tolerance)


def _reference(exercise: Exercise, case: Case, how: Callable[..., Outcome] = run) -> Outcome:
    outcome = how(exercise, exercise.reference, case)
    if outcome.crash:
        raise RuntimeError(f"The reference fails on {case.about}: {outcome.crash.error}")
    return outcome


def _judge_values(exercise: Exercise, answer: Any, cases: list[Case]) -> Verdict | None:
    trials: list[tuple[Case, Outcome]] = []
    for case in cases:
        got = run(exercise, answer, case)
        if got.crash and got.crash.is_stub and _is_in_a_helper(got.crash, answer):
            return _failed(UNFINISHED.format(got.crash.function, got.crash.line), case, got.crash)
        if got.crash and got.crash.is_stub and not trials:
            return Verdict("not attempted")
        if got.crash and got.crash.error.startswith("TooSlow"):
            return _failed(_explain(exercise, got.crash), case, got.crash)
        trials.append((case, got))

    for number, (case, got) in enumerate(trials):
        right = _reference(exercise, case)
        if same_outcome(got, right, case):
            continue
        if got.crash and (diagnosis := got.crash.explain(exercise.errors)):
            return _failed(diagnosis, case, got.crash)
        named = _known_mistakes(exercise, trials[number:] + trials[:number])
        if not named:
            strays = tuple(STRAY.format(name) for name in stray_variables(answer))
            described = _describe(exercise, answer, case, got, right, number)
            named = strays if strays and described == UNNAMED else (*strays, described)
        evidence = "" if got.crash else first_difference(got.value, right.value, case)
        return Verdict("failed", named, case, _small_inputs(case) + evidence, got.crash)

    for case, got in trials:
        if got.modified and not exercise.may_modify_input:
            return _failed(
                f"Your result is right, but your code modifies its input `{got.modified[0]}`, "
                "which the caller still needs. Build a new value: look for `+=`, `*=`, an "
                "assignment to an index, or a method that works in place.",
                case,
            )
    return None


def _known_mistakes(exercise: Exercise, trials: list[tuple[Case, Outcome]]) -> tuple[str, ...]:
    """The diagnoses of the fewest slips that give these outcomes. The first trial is a failure."""
    in_a_trap = bool(trials[0][0].diagnosis)
    # One exception, or nothing but NaN, is too little to tell several slips from.
    is_telling = any(_is_telling(got) for _, got in trials)
    most = MOST_SLIPS_AT_ONCE if is_telling and not in_a_trap else 1
    # A trap may catch a further mistake, which should not hide those that every case shows.
    required = [trial for trial in trials if in_a_trap or not trial[0].diagnosis]

    groups = chain.from_iterable(combinations(exercise.mistakes, n + 1) for n in range(most))
    for group in islice(groups, MOST_COMBINATIONS):
        slips = Slips(group)
        if all(same_outcome(got, run_flawed(exercise, slips, c), c) for c, got in required):
            return tuple(exercise.mistakes[slip] for slip in group)
    return ()


def _is_telling(got: Outcome) -> bool:
    if isinstance(got.value, Tensor):
        return not got.value.isnan().all()
    return got.value is not None


def _describe(
    exercise: Exercise, answer: Any, case: Case, got: Outcome, right: Outcome, number: int
) -> str:
    """What can be said of an answer that makes none of the known mistakes."""
    trap = case.diagnosis if number else ""
    if got.crash:
        return trap or _explain(exercise, got.crash)
    if described := trap or wrong_form(got.value, right.value, case):
        return described
    if described := wrong_pattern(got.value, right.value, case):
        return described
    broken = (_try_property(exercise, answer, test, case).value for test in exercise.properties)
    return next(filter(None, broken), UNNAMED)


def _explain(exercise: Exercise, crash: Crash) -> str:
    return crash.explain(exercise.errors) or crash.explain_in_general()


def _small_inputs(case: Case) -> str:
    """Plain inputs are worth showing. Random tensors are not."""
    if any(isinstance(value, Tensor) and value.numel() > 8 for value in case.args.values()):
        return ""
    shown = ", ".join(f"`{name}={brief(value)}`" for name, value in case.args.items())
    return f"The input was {shown}. " if shown else ""


def _try_property(exercise: Exercise, answer: Any, test: Property, case: Case) -> Outcome:
    def work() -> Outcome:
        return Outcome(test(build(exercise, answer, case)[0], copy.deepcopy(case)))

    return guarded(exercise, work)


def _judge_properties(exercise: Exercise, answer: Any, cases: list[Case]) -> Verdict | None:
    for case in cases:
        for test in exercise.properties if not case.diagnosis else ():
            got = _try_property(exercise, answer, test, case)
            if got.crash or got.value:
                diagnosis = _explain(exercise, got.crash) if got.crash else got.value
                return _failed(diagnosis, case, got.crash)
    return None


def _wrong_gradient(got: Outcome, right: Outcome, case: Case) -> str | None:
    for name, wanted in right.gradients.items():
        if wanted is None:
            continue
        found = got.gradients.get(name)
        if same(torch.zeros_like(wanted) if found is None else found, wanted, 10 * case.tolerance):
            continue
        if found is None:
            return (
                f"Your values are right, but no gradient reaches `{name}`, so nothing there could "
                "learn. Look for `.detach()`, `.data`, `.item()`, `torch.tensor(...)`, `no_grad` "
                "or `requires_grad=False`."
            )
        if found.isnan().any():
            return (
                f"Your values are right, but the gradient for `{name}` is NaN. An infinity or a "
                "zero is hidden from the result, and the backward pass still meets it."
            )
        return (
            f"Your values are right, but the gradient for `{name}` is not. Part of your formula "
            "is cut off from autograd: look for `.detach()`, `.data` or `.item()`."
        )
    return None


def _judge_gradients(exercise: Exercise, answer: Any, cases: list[Case]) -> Verdict | None:
    for case in cases if exercise.gradients else ():
        right = _reference(exercise, case, run_backward)
        if all(gradient is None for gradient in right.gradients.values()):
            continue
        got = run_backward(exercise, answer, case)
        if got.crash:
            return _failed(_explain(exercise, got.crash), case, got.crash)
        if problem := _wrong_gradient(got, right, case):
            return _failed(problem, case)
    return None


def _judge_start(exercise: Exercise, answer: Any, case: Case) -> Verdict | None:
    if exercise.at_start is None:
        return None
    with repeatable():
        problem = exercise.at_start(answer(*copy.deepcopy(case.init)))
    return _failed(problem) if problem else None
