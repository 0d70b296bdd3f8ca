"""`--columns`: say which part each column plays, where its name does not."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from companion.data.layouts import PART_OF, PARTS, has_layout
from companion.data.rows import BadRecord, UnderUnknownHeader, plain_key, shown, text_of
from companion.data.turns import is_turn
from companion.errors import CompanionError, did_you_mean


class Columns:
    """From pairs such as `prompt=q`. A part that is named twice gets both columns."""

    def __init__(self, pairs: Sequence[str], prompts_alone: bool = False) -> None:
        self.sources: dict[str, list[str]] = {}
        for pair in (one for some in pairs for one in re.split(r",(?=[^,=]+=)", some)):
            name, _, column = pair.partition("=")
            if not column.strip():
                raise CompanionError(f"`{pair}` should look like PART=COLUMN, as in text=body.")
            if not (part := PART_OF.get(plain_key(name))):
                raise CompanionError(
                    f"A record has no part `{name}`: write PART=COLUMN. {did_you_mean(name, PARTS)}"
                )
            self.sources.setdefault(part, []).append(column.strip())
        enough = has_layout(self.sources) or (prompts_alone and "prompt" in self.sources)
        if self.sources and not enough:
            raise CompanionError(
                f"The columns name only {', '.join(self.sources)}. A record needs text, or "
                "messages, or prompt and response, or chosen and rejected."
            )

    def fit(self, keys: Iterable[str]) -> bool:
        if not self.sources:
            return has_layout(keys)
        return self.wanted() <= set(map(plain_key, keys))

    def wanted(self) -> set[str]:
        return {plain_key(column) for columns in self.sources.values() for column in columns}

    def apply(self, row: Any) -> Any:
        if not self.sources or not isinstance(row, dict):
            return row
        values = {plain_key(key): value for key, value in row.items()}
        if missing := sorted(self.wanted() - set(values)):
            keys = ", ".join(map(shown, list(row)[:30]))
            raise BadRecord(f"there is no column {missing[0]}, only {keys}.")
        return {
            part: _joined([row.get(name, values[plain_key(name)]) for name in names], names[0])
            for part, names in self.sources.items()
        }


def _joined(values: list[Any], name: str) -> Any:
    """Several columns, or a list of strings such as a story's sections, make paragraphs."""
    if len(values) == 1 and not _is_strings(values[0]):
        return values[0]
    items = [item for value in values for item in (value if _is_strings(value) else [value])]
    return "\n\n".join(text_of(item, name) for item in items if item not in (None, ""))


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def suggestion(row: dict[str, Any]) -> str:
    """The mapping to pass, with this row's own keys in it: those that hold the most text."""
    texts = [key for key, value in row.items() if isinstance(value, str) or _is_strings(value)]
    longest = sorted(texts, key=lambda key: -len(str(row[key])))
    mappings = [f"text={longest[0] if longest else 'COLUMN'}"]
    if len(texts) > 1:
        by_part = {PART_OF.get(plain_key(key)): key for key in reversed(texts)}
        asks, answers = by_part.get("prompt"), by_part.get("response")
        others = [key for key in longest if key not in (asks, answers)]
        others = sorted(others[: (not asks) + (not answers)], key=texts.index)
        mappings.append(f"prompt={asks or others[0]},response={answers or others[-1]}")
    if chats := [k for k, v in row.items() if isinstance(v, list) and v and is_turn(v[0])]:
        mappings = [f"messages={chats[0]}"]
    elif (bulk := max(row, key=lambda key: len(str(row[key])), default=None)) and (
        bulk not in texts and isinstance(row[bulk], dict | list)
    ):
        return (
            f'Most of it is nested inside "{shown(bulk)}". Flatten it to one object for each '
            "record, and say which key is which with --columns text=KEY, or "
            "--columns prompt=KEY,response=KEY."
        )
    by_number = "--columns text=1" if len(row) < 2 else "--columns prompt=1,response=2"
    if isinstance(row, UnderUnknownHeader) and not all(map(_could_be_a_name, row)):
        return (
            "The first line does not look like a header. Add one or, if the table has none, "
            f"name its columns by number, as in {by_number}."
        )
    quoted = [m if re.fullmatch(r"[\w=,.-]+", m) else f'"{shown(m, 100)}"' for m in mappings]
    return (
        f"Say which column is which, as in --columns {' or --columns '.join(quoted)}. In a "
        f"recipe, that is data.columns={quoted[-1]}."
    ) + isinstance(row, UnderUnknownHeader) * (
        " If those keys are really the first record, and the table has no header, give the "
        "columns by number instead: 1, 2 and so on."
    )


def _could_be_a_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.()/:#-]*( [\w()/:#-]+){,2}", cell)) and cell[-1] != "."
