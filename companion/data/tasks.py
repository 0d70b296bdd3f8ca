"""Read test questions: those with choices to pick from, and those with an answer to write.

The rows of a file of test questions, from the containers and formats that training reads.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from companion.console import note, warn
from companion.data import stories
from companion.data.containers import Decoded, Member, members
from companion.data.json_rows import json_rows, looks_like_json
from companion.data.layouts import has_layout
from companion.data.local import JSON_SUFFIXES, TABLE_SUFFIXES, LocalFile, refuse_lfs_pointer
from companion.data.parsing import MOST_EXAMPLES
from companion.data.records import BadRecord, Row, plain_key, shown
from companion.data.sources import Source
from companion.data.streamed import STORY_COUNTS, HubDataset, Stories
from companion.data.tables import Header, arrow_kind, arrow_rows, find_header, table_rows
from companion.data.task_layouts import (
    ANSWERS,
    CHOICES,
    GOLD,
    INSTRUCTION,
    PASSAGE,
    QUERY,
    QUESTION,
    Task,
    answer_task,
    choice_tasks,
    first_key,
    has_choices,
    mark_of,
    unshown,
)
from companion.errors import CompanionError, did_you_mean
from companion.files import read_json

Fits = Callable[[Iterable[str]], bool]  # whether these keys make a question with its answer


def files_of(name: str, encoding: str | None, fits: Fits) -> Iterator[tuple[str, Iterable[Row]]]:
    """The name and the rows of each file."""
    if (listing := Path(name).expanduser() / "dataset_dict.json").is_file():
        name = str(listing.parent / _held_out(name, read_json(listing).get("splits") or []))
    source = Source([name], encoding=encoding)
    for part in source.parts:
        if isinstance(part, LocalFile):
            for member in members(part.path):
                yield member.name, _file_rows(member, source.options.encoding, fits)
        elif isinstance(part, HubDataset):
            yield name, _hub_rows(part, part.split if ":" in name else None)
        elif isinstance(part, Stories):
            yield name, _story_rows(part.split if ":" in name else _held_out(name, stories.SPLITS))
        else:
            raise CompanionError(f"{name} holds text, and no questions. Score it with --text.")


def _held_out(name: str, splits: Iterable[str]) -> str:
    splits = list(splits)
    split = next((s for s in ("test", "validation", "val", "dev", *splits) if s in splits), "")
    note(f"Reading the split `{split}` of {name}.")
    return split


def _file_rows(member: Member, encoding: str | None, fits: Fits) -> Iterator[Row]:
    if arrow_kind(member.head):
        yield from arrow_rows(member)
        return
    notes: list[str] = []
    text = Decoded(member, encoding, notes)
    refuse_lfs_pointer(member, text.head)
    if not text.head.strip():
        return
    if looks_like_json(text.head) or member.suffix in JSON_SUFFIXES:
        yield from json_rows(text)
    else:
        header = find_header(text.head, fits)
        if not (header and header.known):
            header = _mmlu_header(text) or (header if member.suffix in TABLE_SUFFIXES else None)
        if header is None:
            raise CompanionError(
                f"{member.name} is not a file of questions in JSON, JSONL, CSV or Parquet. To "
                "score plain text, use --text."
            )
        # MMLU has a file for each subject, such as anatomy_test.csv.
        subject = re.search(r"(\w+)_(test|val|dev)\.csv", Path(member.name).name)
        for place, row in table_rows(text, header):
            named = subject and isinstance(row, dict)
            yield Row(place, {"subject": subject[1]} | row if subject and named else row)
    for finding in notes:
        warn(finding)


def _mmlu_header(text: Decoded) -> Header | None:
    """MMLU's own files have no header: the question, four choices, and the right one's letter."""
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(text.head[:100_000]), delimiter=separator)
        top = list(islice((row for row in rows if "".join(row).strip()), 2))
        if top and all("".join(row[5:]).strip() in list("ABCDabcd") for row in top):
            padded = all(cell.startswith(" ") for cell in top[0][1:6])
            return Header(0, ["question", *"ABCD", "answer"], separator, padded, known=True)
    return None


def _hub_rows(part: HubDataset, split: str | None) -> Iterator[Row]:
    advice = "A name is owner/name, owner/name:split or owner/name:config:split."
    with part.opened(split, advice) as stream:
        for number, row in enumerate(stream if split else stream[_held_out(part.name, stream)], 1):
            yield Row(f"row {number}", row)


def _story_rows(split: str) -> Iterator[Row]:
    for index in range(STORY_COUNTS[split]):
        story = stories.story(index, split)
        for question in story.questions:
            row: dict[str, Any] = {"id": f"{index} {question.kind}", "context": story.text}
            row |= {"question": question.text, "answer": question.answer}
            row |= {"choices": list(question.choices), "gold": question.gold}
            yield Row(f"story {index}", row)


Questions = str | Path | Sequence[Mapping[str, Any]] | Sequence[Task]  # a name, or the rows
ASKING = (*INSTRUCTION, *QUERY, *QUESTION, "ctx", "ctx_a")
# What --columns may name, and the keys that each then takes the place of.
PARTS = {
    "query": ASKING,
    "question": ASKING,
    "prompt": ASKING,
    "context": PASSAGE,
    "choices": CHOICES,
    "gold": GOLD,
    "answer": GOLD + ANSWERS,
    "response": ANSWERS,
}


def read_tasks(
    data: Questions,
    with_choices: bool,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    skip_bad: bool = False,
) -> list[Task]:
    sources = _sources(columns)

    def fits(names: Iterable[str]) -> bool:
        keys = set(map(plain_key, names))
        if sources:
            return {column for columns in sources.values() for column in columns} <= keys
        return bool(keys & {*ASKING, *PASSAGE} and keys & {*GOLD, *ANSWERS}) or has_layout(keys)

    files: Iterable[tuple[str, Iterable[Row]]]
    if isinstance(data, str | Path):
        name, files = str(data), files_of(str(data), encoding, fits)
    elif ready := [task for task in data if isinstance(task, Task)]:
        return ready
    else:
        name = "The list"
        files = [(name, [Row(f"item {number}", row) for number, row in enumerate(data, 1)])]

    tasks, errors, unread = [], [], dict[str, None]()
    for file, rows in files:
        flat = [inner for row in rows for inner in _spread(row, sources)]
        read = choice_tasks(file, flat) if with_choices else _answer_tasks(file, flat)
        for (place, task), (_, row) in zip(read, flat, strict=True):
            if isinstance(task, Task):
                tasks.append(task)
                unread |= dict.fromkeys(unshown(row, task))
            else:
                errors.append(f"{file}, {place}: {task}")
    if errors and not (skip_bad and tasks):
        raise CompanionError(
            errors[0] + " To leave out such records, use --skip-bad." * bool(tasks)
        )
    if not tasks:
        raise CompanionError(f"{name} holds no questions.")
    if errors:
        counts = f"{name}: skipped {len(errors):,} of {len(errors) + len(tasks):,} records."
        warn("\n  ".join([counts, *errors[:MOST_EXAMPLES]]))
    if unread:
        warn(
            f"{name}: the model is not shown {', '.join(map(shown, list(unread)[:30]))}. If the "
            "question needs one, name each of its passages with --columns context=KEY."
        )
    return tasks


def _sources(pairs: Sequence[str]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for pair in (one for some in pairs for one in re.split(r",(?=[^,=]+=)", some)):
        part, _, column = map(plain_key, pair.partition("="))
        if part not in PARTS or not column:
            raise CompanionError(
                f"`{shown(pair)}` should look like PART=COLUMN, as in question=q. "
                + did_you_mean(part, PARTS) * (part not in PARTS)
            )
        if part in sources and part not in ("choices", "context"):
            raise CompanionError(f"--columns names {part} twice. Only choices and context may be.")
        sources.setdefault(part, []).append(column)
    return sources


def _spread(row: Row, sources: dict[str, list[str]]) -> Iterator[Row]:
    """Rows with plain keys. One can hold many, as SQuAD's articles hold paragraphs of questions."""
    place, value = row
    if not isinstance(value, Mapping):
        cause = f"a question should be an object with keys, not {shown(value)}."
        yield row if isinstance(value, BadRecord) else Row(place, BadRecord(cause))
        return
    fields = {plain_key(str(key)): item for key, item in value.items()}
    fields = {key: list(item) if isinstance(item, tuple) else item for key, item in fields.items()}
    if isinstance(arc := fields.get("question"), dict) and "stem" in arc:  # as its authors have it
        fields |= {plain_key(str(key)): item for key, item in arc.items()}
        fields["question"] = fields.pop("stem")
    asking = {*ASKING, *CHOICES, *ANSWERS}
    asking.update(column for part in ASKING for column in sources.get(part, []))
    lists = [k for k, v in fields.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1 and not asking & set(fields) and not has_layout(fields):
        for number, item in enumerate(fields.pop(lists[0]), 1):
            inner = fields | item if isinstance(item, dict) else item
            yield from _spread(Row(f"{place}, {shown(lists[0])} {number}", inner), sources)
    elif missing := [c for columns in sources.values() for c in columns if c not in fields]:
        keys = ", ".join(map(shown, list(fields)[:30]))
        yield Row(place, BadRecord(f"there is no column {shown(missing[0])}, only {keys}."))
    else:
        replaced = {key for part, columns in sources.items() for key in (*PARTS[part], *columns)}
        renamed = {key: item for key, item in fields.items() if key not in replaced}
        for part, columns in sources.items():
            cells = [fields[column] for column in columns]
            if part == "context" and all(isinstance(cell, str | None) for cell in cells):
                cells = ["\n".join(filter(None, cells))]
            renamed[part] = cells if len(cells) > 1 else cells[0]
        yield Row(place, renamed)


def _answer_tasks(file: str, rows: list[Row]) -> list[Row]:
    """Beside choices, an answer such as 1 or B stands for the text of one of them."""
    keyed = {
        i: Row(place, row | {"answer": row[key]})
        for i, (place, row) in enumerate(rows)
        if isinstance(row, dict) and (key := first_key(row, ANSWERS)) and has_choices(row)
    }
    chosen = dict(zip(keyed, choice_tasks(file, list(keyed.values())), strict=True))
    tasks = []
    for i, (place, row) in enumerate(rows):
        try:
            if isinstance(row, BadRecord):
                raise row
            task = answer_task(row)
            if i in chosen and re.fullmatch(r"[A-Z]|-?[0-9]+", mark_of(task.answers[0])):
                if isinstance(picked := chosen[i][1], BadRecord):
                    raise picked
                answers = (picked.choices[picked.gold].strip(),)
                task = replace(task, answers=answers, choices=picked.choices, gold=picked.gold)
            tasks.append(Row(place, task))
        except BadRecord as error:
            tasks.append(Row(place, error))
    return tasks
