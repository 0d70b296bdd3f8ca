"""From the rows of one file to records, with a count of what was found and what was skipped."""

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
    with_plain_keys,
)
from companion.data.task_layouts import GOLD, AnswerKey, first_key, has_choices
from companion.data.turns import is_turn
from companion.errors import CompanionError
from companion.tokenizer.messages import is_trained

MOST_EXAMPLES = 3  # of skipped records, and of notes on the files in one archive
MOST_SKIPPED_AT_FIRST = 1000  # with no good record yet, it is the file that is wrong
WRAPPERS = ("data", "records", "rows", "items", "examples", "documents", "texts", "train")
QUIZZES_AT_ONCE = 1000

# Looks at a record before it is handed on. It raises BadRecord, or returns what is worth a mention.
Check = Callable[[Record], list[str]]


@dataclass(frozen=True)
class Options:
    """How the user wants the files to be read."""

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
        if len(self.notes) > MOST_EXAMPLES:
            found.append(f"{name} has {len(self.notes) - MOST_EXAMPLES:,} more notes, not shown.")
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
    """The record of each row. A bad row stops the reading, or is counted and skipped.

    `waiting` always holds what has been taken from `rows`, and is still to be handed on.
    """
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
            cure = " To leave out such records, use --skip-bad or data.skip_bad=true."
            if isinstance(error, NoLayout) and not good:
                message, cure = f"{message} {suggestion(row)}", ""
            if not options.skip_bad:
                raise CompanionError(message + cure) from None
            bad, first = bad + 1, first or message
            tally.skipped += 1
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
            tally.remarks.update([*remarks, *_remarks(row, turns)])
        yield record
    if bad and not good:
        raise CompanionError(f"{first} None of its first {bad:,} records could be read.")


def _one_by_one(
    rows: Iterator[Row], name: str, columns: Columns, waiting: deque[Row]
) -> Iterator[Row]:
    """A row for each record. A question with choices becomes a prompt and a response."""
    first_quizzes: list[Row] = []
    while True:
        while waiting:
            yield waiting.popleft()
        row = next(rows, None)
        if row is None:
            return
        found = _spread(row, columns)
        if not columns.sources and any(_is_quiz(value) for _, value in found):
            # What an answer of 1 means depends on the other rows, so read ahead.
            for ahead in islice(rows, QUIZZES_AT_ONCE):
                found += _spread(ahead, columns)
            quizzes = [Row(at, with_plain_keys(value)) for at, value in found if _is_quiz(value)]
            key = AnswerKey(name, first_quizzes + quizzes)
            first_quizzes = first_quizzes or quizzes
            found = [Row(at, _answered(v, key) if _is_quiz(v) else v) for at, v in found]
        waiting.extend(found)


def _is_quiz(row: Any) -> bool:
    fields = with_plain_keys(row)
    has_answer = first_key(fields, GOLD) is not None
    return has_answer and "messages" not in map(PART_OF.get, fields) and has_choices(fields)


def _answered(quiz: dict[str, Any], key: AnswerKey) -> dict[str, Any] | BadRecord:
    """The question and its choices as a prompt, and the right choice as the response."""
    fields = with_plain_keys(quiz)
    try:
        task = key.task(fields)
    except BadRecord as error:
        return error
    lines = [f"{a}. {choice}" for a, choice in zip(ascii_uppercase, task.choices, strict=False)]
    prompt = "\n".join([task.query(labelled=False), *lines, *task.choices[len(lines) :]])
    kept = {k: value for k, value in fields.items() if PART_OF.get(k) in ("system", "text")}
    return kept | {"prompt": prompt, "response": task.choices[task.gold]}


def _spread(row: Row, columns: Columns) -> list[Row]:
    """The rows that one row holds, which is usually only itself."""
    inside = enumerate(_records_inside(row.value, columns), 1)
    return [Row(f"{row.place}, record {number}", item) for number, item in inside] or [row]


def _records_inside(value: Any, columns: Columns) -> list[Any]:
    """The records of a list, of `{"data": [...]}`, or of an instruction with its `instances`."""
    if _holds_records(value):
        return list(value)
    if not isinstance(value, dict) or columns.fit(value) or _is_quiz(value):
        return []
    lists = [key for key in value if _holds_records(value[key])]
    if len(lists) != 1:
        return []
    items = value[lists[0]]
    shared = {key: value[key] for key in value if key != lists[0]}
    records = [shared | item if isinstance(item, dict) else item for item in items]
    if columns.sources:
        return records
    if len(shared) > 2 and not has_layout(records[0]):
        return []  # more likely one record with a list of details
    # SQuAD's `answers` and a post's `comments` have a `text`, yet are only a part of one record.
    is_wrapper = plain_key(lists[0]) in WRAPPERS or not any(type(v) is str for v in shared.values())
    return records if is_wrapper or "text" not in with_plain_keys(items[0]) else []


def _holds_records(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not is_turn(first) and not {"role", "from"} & set(first)


def _remarks(row: Any, turns: Conversation) -> Iterator[str]:
    """What the user should hear about a conversation's marks and weights."""
    if any(turn["role"] == "assistant" and not is_trained(turn) for turn in turns):
        yield "an answer that is marked as not to be trained, and is not"
    values = row.values() if isinstance(row, dict) else [row]
    items = [item for value in values if isinstance(value, list) for item in value]
    if any(isinstance(item, dict) and item.get("weight") not in (None, 0, 1) for item in items):
        yield 'a turn with a "weight" other than 0 and 1, which counts as 1'
