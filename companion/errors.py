"""Errors that a user can cure."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class CompanionError(Exception):
    """Bad input or a failed run. The message names the cause and the cure."""


class TrainingFailed(CompanionError):
    """The input was accepted, and then the run went wrong."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or lists them all."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def how_to_install(extra: str) -> str:
    """The cure for a missing extra. Without -e, pip would swap the checkout for a copy of it."""
    return f'In the project\'s folder, run: pip install -e ".[{extra}]"'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CompanionError(
            f"{purpose} needs `{error.name}`, which comes with the `{extra}` extra. "
            f"{how_to_install(extra)}"
        ) from error
