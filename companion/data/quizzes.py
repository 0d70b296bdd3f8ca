"""Questions with choices, as rows to train on: the choices are asked, and one of them answers."""

from string import ascii_uppercase
from typing import Any

from companion.data.layouts import PART_OF
from companion.data.rows import BadRecord, Row, plain_key
from companion.data.task_keys import choice_tasks
from companion.data.task_layouts import GOLD, first_key, has_choices


def is_quiz(row: Any) -> bool:
    if not isinstance(row, dict):
        return False
    fields = _fields(row)
    if not first_key(fields, GOLD) or "messages" in map(PART_OF.get, fields):
        return False
    return has_choices(fields)


def answered(file: str, rows: list[Row], earlier: list[Row]) -> list[Row]:
    """The rows, with a prompt and a response in the place of each quiz, as `eval` reads it.

    Whether an answer of 1 counts from 0 depends on the other rows, the `earlier` ones included.
    """
    rows = [*earlier, *rows]
    quizzes = {i: Row(place, _fields(row)) for i, (place, row) in enumerate(rows) if is_quiz(row)}
    for i, (place, task) in zip(quizzes, choice_tasks(file, [*quizzes.values()]), strict=True):
        row = quizzes[i].value
        if isinstance(task, BadRecord):
            rows[i] = Row(place, task)
            continue
        listed = [f"{a}. {b}" for a, b in zip(ascii_uppercase, task.choices, strict=False)]
        listed += task.choices[len(listed) :]
        prompt = "\n".join([task.query(labelled=False), *listed])
        kept = {key: value for key, value in row.items() if PART_OF.get(key) in ("system", "text")}
        rows[i] = Row(place, kept | {"prompt": prompt, "response": task.choices[task.gold]})
    return rows[len(earlier) :]


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    return {plain_key(str(key)): value for key, value in row.items()}
