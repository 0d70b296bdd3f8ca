"""From one file's rows to records, keeping count of what was found and what was skipped.

Questions with choices, as rows to train on: the choices are asked, and one of them answers.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from string import ascii_uppercase
from typing import Any

from companion.data.layouts import PART_OF, Columns, NoLayout, has_layout, read_row, suggestion
from companion.data.records import (
    BadRecord,
    Conversation,
    Record,
    Row,
    Text,
    as_conversation,
    plain_key,
)
from companion.data.task_layouts import GOLD, choice_tasks, first_key, has_choices
from companion.data.turns import is_turn
from companion.errors import CompanionError
from companion.tokenizer.messages import is_trained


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


MOST_EXAMPLES = 3  # of skipped records, and of notes on the files in one archive
MOST_SKIPPED_AT_FIRST = 1000  # with no good record yet, it is the file that is wrong
WRAPPERS = ("data", "records", "rows", "items", "examples", "documents", "texts", "train")
QUIZZES_AT_ONCE = 1000

# Looks at a record before it is handed on. It raises BadRecord, or returns what is worth a mention.
Check = Callable[[Record], list[str]]


@dataclass(frozen=True)
class Options:
    documents: str
    columns: Columns
    encoding: str | None
    skip_bad: bool
    form: str | None = None  # `pairs` or `prompts`, where an objective wants those


@dataclass
class Tally:
    """What one pass over a file has met so far."""

    formats: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    unused: set[str] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)  # each follows "records have"
    empty: int = 0
    skipped: int = 0
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def findings(self, name: str) -> list[str]:
        found, total = self.notes[:MOST_EXAMPLES], self.layouts.total()
        if self.skipped:
            counts = f"{name}: skipped {self.skipped:,} of {total + self.skipped:,} records."
            found.append("\n  ".join([counts, *self.errors]))
        if self.empty:
            found.append(f"{name}: {self.empty:,} of {total:,} records have an empty turn.")
        for what, count in self.remarks.items():
            found.append(f"{name}: {count:,} of {total:,} records have {what}.")
        if len(self.layouts) > 1 and set(self.layouts) - {"text", "messages", "preference pairs"}:
            layouts = ", ".join(f"{n:,} {layout}" for layout, n in self.layouts.items())
            found.append(f"{name} mixes layouts ({layouts}). Does a record lack a key?")
        return found


def parse_rows(
    rows: Iterable[Row],
    name: str,
    options: Options,
    tally: Tally,
    chat: bool,
    check: Check | None = None,
    waiting: deque[Row] | None = None,
) -> Iterator[Record]:
    """`waiting` always holds what has been taken from `rows`, and is still to be handed on."""
    good, bad, first, prompts_alone = 0, 0, "", options.form == "prompts"
    waiting = deque() if waiting is None else waiting
    for place, row in _one_by_one(iter(rows), name, options.columns, waiting):
        try:
            if isinstance(row, BadRecord):
                raise row
            record, layout, unused = read_row(options.columns.apply(row), chat, prompts_alone)
            remarks = check(record) if check else []
        except BadRecord as error:
            message = f"{name}, {place}: {error}"
            if unknown := isinstance(error, NoLayout) and not good:
                message += f" {suggestion(row)}"
            if not options.skip_bad:
                cure = " To leave out such records, use --skip-bad or data.skip_bad=true."
                raise CompanionError(message + cure * (not unknown)) from None
            bad, first, tally.skipped = bad + 1, first or message, tally.skipped + 1
            if len(tally.errors) < MOST_EXAMPLES:
                tally.errors.append(message)
            if not good and bad == MOST_SKIPPED_AT_FIRST:
                break
            continue
        good += 1
        tally.layouts[layout] += 1
        if len(tally.unused) < 30:
            tally.unused.update(unused)
        if not isinstance(record, Text):
            turns = as_conversation(record)
            tally.empty += not all(t["content"].strip() or "tool_calls" in t for t in turns)
            tally.remarks.update([*remarks, *_about_training(row, turns)])
        yield record
    if bad and not good:
        raise CompanionError(f"{first} None of its first {bad:,} records could be read.")


def _one_by_one(
    rows: Iterator[Row], name: str, columns: Columns, waiting: deque[Row]
) -> Iterator[Row]:
    """A row for each record."""
    first_quizzes: list[Row] = []
    while True:
        while waiting:
            yield waiting.popleft()
        if (row := next(rows, None)) is None:
            return
        found = list(_spread(row, columns))
        if not columns.sources and any(is_quiz(value) for _, value in found):
            found += [
                one for more in islice(rows, QUIZZES_AT_ONCE) for one in _spread(more, columns)
            ]
            found, first_quizzes = answered(name, found, first_quizzes), first_quizzes or found
        waiting.extend(found)


def _spread(row: Row, columns: Columns) -> Iterator[Row]:
    """A row can hold many records: `{"data": [...]}`, or an instruction with its `instances`."""
    place, value = row
    inside: list[Any] = []
    if _holds_records(value):
        inside = value
    elif isinstance(value, dict) and not columns.fit(value) and not is_quiz(value):
        lists = [key for key in value if _holds_records(value[key])]
        if len(lists) == 1:
            shared = {key: value[key] for key in value if key != lists[0]}
            inside = [shared | item if isinstance(item, dict) else item for item in value[lists[0]]]
            if not columns.sources and not has_layout(inside[0]) and len(shared) > 2:
                inside = []  # more likely a record with a list of details
            elif not columns.sources and _are_remarks(lists[0], value[lists[0]][0], shared):
                inside = []
    if not inside:
        yield row
    for number, item in enumerate(inside, 1):
        yield Row(f"{place}, record {number}", item)


def _are_remarks(key: str, first: dict[str, Any], beside: dict[str, Any]) -> bool:
    """SQuAD's `answers` and a post's `comments` have a `text`, yet are only part of a record."""
    has_text = "text" in map(plain_key, first)
    has_strings = any(isinstance(value, str) for value in beside.values())
    return has_text and has_strings and plain_key(key) not in WRAPPERS


def _about_training(row: Any, turns: Conversation) -> list[str]:
    fields = row if isinstance(row, dict) else {"messages": row}
    lists = (value for value in fields.values() if isinstance(value, list))
    weights = [item.get("weight") for items in lists for item in items if isinstance(item, dict)]
    found = {
        "an answer that is marked as not to be trained, and is not": any(
            turn["role"] == "assistant" and not is_trained(turn) for turn in turns
        ),
        'a turn with a "weight" other than 0 and 1, which counts as 1': any(
            weight not in (None, 0, 1) for weight in weights
        ),
    }
    return [what for what, present in found.items() if present]


def _holds_records(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not is_turn(first) and not {"role", "from"} & set(first)
