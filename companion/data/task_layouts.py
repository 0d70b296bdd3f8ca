"""From one row of a benchmark to a task: ARC, HellaSwag, MMLU, GSM8K, SQuAD and their like.

Which choice is the right one? An answer such as 2 can be read in three ways, so the whole file
decides: it may be an index from 0, an index from 1, or the text of a choice.
"""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from companion.console import note
from companion.data.layouts import NoLayout, read_row
from companion.data.records import BadRecord, Row, Text, as_conversation, shown, text_of
from companion.errors import CompanionError

# The keys for each part. All that ask are shown. Of the others, a row's first is used.
INSTRUCTION = ("instruction",)
QUERY = ("query", "prompt")  # shown to the model as it is
QUESTION = ("question", "question_stem", "problem")  # shown after "Question: "
PASSAGE = ("context", "passage", "premise", "input")
CHOICES = ("choices", "options", "endings")
GOLD = ("gold", "answerkey", "answer_key", "answer_index", "answer", "correct_answer", "label")
ANSWERS = ("answers", "answer", "reference", "references", "target", "solution")
HELLASWAG = ("activity_label", "ctx", "ctx_a", "ctx_b")
TURNS = ("messages", "conversations", "conversation", "history")
ABOUT = ("id", "ind", "subject", "title", "version", "source_id", "split", "split_type")
LABEL = "Question: "
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


@dataclass(frozen=True)
class Task:
    question: str
    passage: str = ""
    label: str = ""  # what stands before the question in a prompt of plain text
    earlier: tuple[dict[str, str], ...] = ()  # the turns of a conversation before the question
    choices: tuple[str, ...] = ()
    gold: int = 0
    answers: tuple[str, ...] = ()  # any of them is right
    subject: str = ""
    id: str | None = None

    def query(self, labelled: bool = True) -> str:
        return "\n".join(filter(None, [self.passage, self.label * labelled + self.question]))


def first_key(row: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if row.get(key) not in (None, "")), None)


def choice_task(row: dict[str, Any]) -> tuple[Task, list[str]]:
    """A task that lacks its `gold`, and the labels of its choices."""
    choices, labels = _choices(row)
    if "endings" in row and (ctx := first_key(row, ("ctx_a", "ctx"))):
        row = row | {"query": _hellaswag_query(row, ctx)}
        choices = [_without_wikihow_marks(choice) for choice in choices]
    task = replace(_asked(row), choices=tuple(choices))
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise BadRecord("a question needs two or more choices, and none may be empty.")
    return task, labels


def has_choices(row: dict[str, Any]) -> bool:
    with suppress(BadRecord):
        choices, labels = _choices(row)
        are_operands = labels == ["A", "B"] and "a" in row and str(row.get("answer")).isdigit()
        return len(choices) > 1 and not are_operands
    return False


def unshown(row: dict[str, Any], task: Task) -> list[str]:
    """The keys whose text is nowhere in the task, and so could be a lost part of its question."""
    known = {*QUERY, *QUESTION, *CHOICES, *GOLD, *ANSWERS, *ABOUT, "plausible_answers"}
    known.update(HELLASWAG * ("endings" in row) + TURNS * (not task.choices))
    earlier = [turn["content"] for turn in task.earlier]
    seen = "\n".join([task.query(), *earlier, *task.choices, *task.answers])
    texts = {key: value for key, value in row.items() if isinstance(value, str | list | dict)}
    return [k for k, v in texts.items() if v and k not in known and str(v).strip() not in seen]


def answer_task(row: dict[str, Any]) -> Task:
    key = first_key(row, ANSWERS)
    is_chat = first_key(row, (*INSTRUCTION, "system", "history", "messages"))
    if is_chat or not key or not first_key(row, QUERY + QUESTION + PASSAGE):
        return _last_exchange(row)
    value = row[key]
    if isinstance(value, str) and key in ("answers", "references"):
        value = _cell(value)
    if isinstance(value, dict):  # SQuAD and TriviaQA, as the hub has them
        value = value.get("text", value.get("aliases", str(value)))
    values = value if isinstance(value, list) else [value]
    answers = [text_of(v.get("text") if isinstance(v, dict) else v, key).strip() for v in values]
    if answers and not any(answers):
        raise BadRecord(f'"{key}" is empty.')
    answers = list(filter(None, answers)) or ["unanswerable"]  # SQuAD 2 lists no answer for those
    return replace(_asked(row), answers=tuple(dict.fromkeys(answers)))


def _asked(row: dict[str, Any]) -> Task:
    def texts(keys: tuple[str, ...]) -> dict[str, str]:
        found = {key: text_of(row[key], key) for key in keys if row.get(key) not in (None, "")}
        return {key: text for key, text in found.items() if text.strip()}

    asking, passages = texts(INSTRUCTION + QUERY + QUESTION), list(texts(PASSAGE).values())
    parts: list[str] = []
    for key, text in asking.items():
        text = text.strip().removeprefix(LABEL) if key in QUESTION else text
        if not any(text in part for part in parts):  # a query is often made from the question
            parts.append(text)
    if set(asking) == set(INSTRUCTION):  # its input follows it, as in fine-tuning
        parts, passages = ["\n\n".join(parts + passages)], []
    elif not parts and passages:
        parts = [passages.pop()]
    if not (question := "\n".join(parts)).strip():
        raise BadRecord(f'there is no "query" or "question". {_has(row)}')
    label = LABEL if asking and set(asking) <= set(QUESTION) else ""
    subject = text_of(str(row.get("subject") or ""), "subject")
    return Task(question, "\n".join(dict.fromkeys(passages)), label, subject=subject, id=_id(row))


def _last_exchange(row: dict[str, Any]) -> Task:
    """Any layout that fine-tuning reads. The last answer is the one to match."""
    try:
        record = read_row(row, True)[0]
    except NoLayout:
        record = Text("")
    turns = [] if isinstance(record, Text) else [dict(turn) for turn in as_conversation(record)]
    if [turn["role"] for turn in turns[-2:] if turn["content"].strip()] != ["user", "assistant"]:
        raise BadRecord(f'there is no "question" with an "answer". {_has(row)}')
    *earlier, question, answer = turns
    answers = (answer["content"].strip(),)
    return Task(question["content"], earlier=tuple(earlier), answers=answers, id=_id(row))


def _choices(row: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The choices and their labels. ARC labels some 1 to 4."""
    labels: Any = None
    if key := first_key(row, CHOICES):
        value = _cell(row[key]) if isinstance(row[key], str) else row[key]
        if isinstance(value, dict) and "text" in value:
            value, labels = value["text"], value.get("label")
        elif isinstance(value, dict):  # {"A": ..., "B": ...}
            value, labels = list(value.values()), list(value)
        elif isinstance(value, list) and all(isinstance(choice, dict) for choice in value):
            value, labels = [c.get("text") for c in value], [c.get("label") for c in value]
        if not isinstance(value, list):
            raise BadRecord(f'"{key}" must be a list such as ["yes", "no"], not {shown(value)}.')
    else:  # a column for each
        pattern = r"(?:option|choice)_?([a-z]|\d\d?)|([a-z])"
        columns = {m[1] or m[2]: v for k, v in row.items() if (m := re.fullmatch(pattern, k))}
        series: list[Iterable[str]] = [ascii_lowercase, map(str, count(0)), map(str, count(1))]
        labels = max((list(takewhile(columns.__contains__, names)) for names in series), key=len)
        key, value = "choices", [columns[label] for label in labels]
        while value and value[-1] in (None, ""):
            del value[-1], labels[-1]
        if not value:
            raise BadRecord(f'there are no "choices". {_has(row)} With none, use --answers.')
        if str(row.get(first_key(row, GOLD) or "")).strip().upper() in list(ascii_uppercase):
            labels = None
    if not isinstance(labels, list) or len(labels) != len(value) or None in labels:
        labels = ascii_uppercase[: len(value)]
    return [text_of(choice, key) for choice in value], [str(x).upper() for x in labels]


def _cell(text: str) -> Any:
    """A list in a table's cell, as JSON, Python or NumPy writes it. NumPy leaves the commas out."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_float=str), list | dict):
            return value
    if text.lstrip()[:1] in ("[", "{"):
        pattern = rf"""({QUOTED})(\s+(?=['"]))?|array\(|(?:,\s*dtype=[^)]*)?\)"""
        python = re.sub(pattern, lambda m: (m[1] or "") + "," * bool(m[2]), text.strip())
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(python)
    return text


def _hellaswag_query(row: dict[str, Any], key: str) -> str:
    query = text_of(row[key], key)
    if key == "ctx_a":
        query += " " + text_of(row.get("ctx_b") or "", "ctx_b").capitalize()
    if activity := row.get("activity_label"):
        query = f"{text_of(activity, 'activity_label')}: {query}"
    return _without_wikihow_marks(query)


def _without_wikihow_marks(text: str) -> str:
    """Such as [title] and [step]. The spaces that are left are those that lm-eval leaves."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _id(row: dict[str, Any]) -> str | None:
    return text_of(str(row[key]), key) if (key := first_key(row, ("id", "ind"))) else None


def _has(row: dict[str, Any]) -> str:
    keys = ", ".join(shown(key) for key in list(row)[:30] if row[key] not in (None, ""))
    return f"It has {keys or 'no values'}. Name other keys as in --columns question=q,answer=a."


INDEX_KEYS = ("gold", "label", "answer_index")  # these often count from 0, even beside choice1


class Reading(NamedTuple):
    """What one row's answer could mean."""

    place: str
    task: Task
    key: str
    answer: str
    labelled: int | None  # the choice that has it as its letter or label
    spelled: int | None  # the choice that has it as its text
    number: int | None  # if it may be an index
    first: int  # the number of the first choice, going by this row alone

    def pointed(self, first: int) -> int | None:
        if self.number is None:
            return self.labelled
        return self.number - first if 0 <= self.number - first < len(self.task.choices) else None


def mark_of(answer: str) -> str:
    """`(b)` as B, and `2.0` as 2."""
    return re.sub(r"^\(|(\.0*|\))$", "", answer.strip()).upper()


def choice_tasks(file: str, rows: list[Row]) -> list[Row]:
    """For each row, its task or what is wrong with it."""
    tasks, read = list(rows), dict[int, Reading]()
    for i, (place, row) in enumerate(rows):
        try:
            if not isinstance(row, BadRecord):
                read[i] = _reading(place, row)
        except BadRecord as error:
            tasks[i] = Row(place, error)

    readings = list(read.values())
    spelled = sum(r.spelled is not None for r in readings)
    usual = sum(r.pointed(r.first) is not None for r in readings)
    shifted = sum(r.pointed(1 - r.first) is not None for r in readings)
    is_spelled = spelled > usual and spelled >= shifted
    firsts = [] if is_spelled else [_first_number(file, readings, first) for first in (0, 1)]
    for i, r in read.items():
        if (gold := r.spelled if is_spelled else r.pointed(firsts[r.first])) is not None:
            tasks[i] = Row(r.place, replace(r.task, gold=gold))
            continue
        cure = "Spell it out, as most rows do."
        if not is_spelled:
            cure = f"Give its letter, or its index counted from {firsts[r.first]}."
        cause = f"the answer {shown(r.answer)} names none of the {len(r.task.choices)} choices."
        tasks[i] = Row(r.place, BadRecord(f"{cause} {cure}"))
    return tasks


def _reading(place: str, row: dict[str, Any]) -> Reading:
    task, labels = choice_task(row)
    if not (key := first_key(row, GOLD)):
        raise BadRecord(
            'no right choice is given, as "gold" or "answer". A test split often hides its '
            "answers: use the validation split."
        )
    answer = text_of(row[key], key).strip()
    mark, first = mark_of(answer), int(labels[0] == "1")
    labelled = labels.index(mark) if mark in labels else None
    is_counted = labels == [str(first + i) for i in range(len(labels))]
    is_number = re.fullmatch(r"[0-9]{1,9}", mark) and (is_counted or labelled is None)
    spelled = next((i for i, choice in enumerate(task.choices) if choice.strip() == answer), None)
    if mark.isdigit() and key not in ("answer", "correct_answer"):
        spelled = None
    number = int(mark) if is_number else None
    return Reading(place, task, key, answer, labelled, spelled, number, first)


def _first_number(file: str, readings: list[Reading], usual: int) -> int:
    """Only a file that counts from 0 has a 0, and only one that counts from 1 has a 4 of 4.

    A doubt is no bad record that could be skipped: it would shift the answer of every other row.
    """
    numbered = [r for r in readings if r.first == usual and r.number is not None]
    zero = next((r for r in numbered if r.number == 0), None)
    last = next((r for r in numbered if r.number == len(r.task.choices)), None)
    if zero and last:
        raise CompanionError(
            f"{file} counts its choices both from 0 ({zero.place} has the answer 0) and from 1 "
            f"({last.place} has {last.number} of {last.number}). Count one way, or give letters."
        )
    if shows := zero or last:
        if (first := int(shows is last)) != usual:
            note(f"{file} counts its choices from {first}: {shows.place} has {shows.number}.")
        return first
    if usual and (vague := next((r for r in numbered if r.key in INDEX_KEYS), None)):
        raise CompanionError(
            f'{file}, {vague.place}: "{vague.key}" could count from 0, or from 1 as the choices '
            "do, and no row shows which. Give the answers as letters."
        )
    return usual
