"""From one row to a record. The row's keys say which layout it has.

`--columns`: say which part each column plays, where its name does not.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from companion.data.records import (
    BadRecord,
    Conversation,
    Preference,
    Record,
    Text,
    UnderUnknownHeader,
    as_text,
    plain_key,
    shown,
    text_of,
)
from companion.data.turns import (
    REASONING_KEYS,
    from_cell,
    is_false,
    is_transcript,
    is_turn,
    read_transcript,
    read_turns,
    turn,
    with_system,
)
from companion.errors import CompanionError, did_you_mean
from companion.tokenizer.messages import as_context

# Each part of a record, and the keys that people give it.
PARTS = {
    "text": ["text"],
    "messages": ["messages", "conversations", "conversation"],
    "system": ["system", "system_prompt"],
    "tools": ["tools", "functions"],
    "history": ["history"],
    "prompt": ["prompt", "instruction", "question", "query", "problem", "user", "human", "问题"],
    "passage": ["passage", "premise"],
    "context": ["context", "input"],
    "response": ["response", "output", "completion", "answer", "solution", "assistant", "答案"],
    "chosen": ["chosen", "chosen_response", "chosen_messages", "chosen_conversations"],
    "rejected": ["rejected", "rejected_response", "rejected_messages", "rejected_conversations"],
    "reasoning": list(REASONING_KEYS),
    "label": ["label"],
}
PART_OF = {key: part for part, keys in PARTS.items() for key in keys}
NAMES = {
    "conversations": "ShareGPT",
    "instruction and output": "Alpaca",
    "instruction and response": "Dolly",
}


class NoLayout(BadRecord):
    """The keys are not ones that we know."""


class Fields:
    """A row's values, by the part that each plays."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row, self.keys, self.used = row, dict[str, list[str]](), set[str]()
        for key in row:
            if part := PART_OF.get(plain_key(key)):
                self.keys.setdefault(part, []).append(key)

    def has(self, part: str) -> bool:
        """A table with rows of several layouts fills the gaps with nulls."""
        return any(self.row[key] is not None for key in self.keys.get(part, []))

    def key(self, part: str) -> str:
        keys = self.keys.get(part, [part])
        if part in ("text", "messages") and self.row.get(part) is not None:
            keys = [part]
        self.used.update(keys)
        keys = [key for key in keys if self.row.get(key) not in (None, "")] or keys[:1]
        if any(self.row[key] != self.row[keys[0]] for key in keys[1:]):
            first, second = shown(keys[0]), shown(keys[1])
            raise NoLayout(f'both "{first}" and "{second}" could be the {part}.')
        return keys[0]

    def value(self, part: str) -> Any:
        return self.row.get(self.key(part))

    def text(self, part: str) -> str:
        return text_of(self.value(part), self.key(part))

    def turns(self, part: str) -> Conversation:
        return read_turns(self.value(part), self.key(part))


def has_layout(keys: Iterable[str]) -> bool:
    parts = {PART_OF.get(plain_key(key)) for key in keys}
    exchange = "response" in parts and parts & {"prompt", "context"}
    return bool(exchange or parts & {"text", "messages"} or {"chosen", "rejected"} <= parts)


def read_row(row: Any, chat: bool, prompts_alone: bool = False) -> tuple[Record, str, list[str]]:
    """The record, the name of its layout, and the keys that it has no use for.

    Some rows have a conversation's parts, and also the `text` made from them: `chat` picks.
    """
    if isinstance(row, list):
        return read_turns(row, "a row that is a list"), "list of turns", []
    if not isinstance(row, dict):
        raise BadRecord(f"expected an object or a list of turns, not {shown(row)}.")
    fields = Fields(row)
    answered = any(map(fields.has, ("response", "chosen", "rejected", "messages")))
    if prompts_alone and fields.has("prompt") and not answered:
        return _prompt(fields)[0], "prompts", [key for key in row if key not in fields.used]
    try:
        record, layout = _richest(fields, chat)
    except BadRecord:
        if row.get("messages") is None and row.get("text") is None:
            raise
        fields = Fields({key: row[key] for key in ("messages", "text") if row.get(key) is not None})
        record, layout = _richest(fields, chat)
    return record, NAMES.get(layout, layout), [key for key in row if key not in fields.used]


def _richest(fields: Fields, chat: bool) -> tuple[Record, str]:
    if fields.has("text") and not chat and fields.row.get("messages") is None:
        return Text(fields.text("text"), as_conversation=_conversation_in(fields.row)), "text"
    if fields.has("chosen") or fields.has("rejected"):
        return _preference(fields), "preference pairs"
    if fields.has("messages"):
        turns = _framed(fields.turns("messages"), fields)
        return _labelled(turns, fields), plain_key(fields.key("messages"))
    asks = "prompt" if "prompt" in fields.keys else "context"
    if asks in fields.keys and "response" in fields.keys:
        prompt, answers = _prompt(fields)
        layout = f"{plain_key(fields.key(asks))} and {plain_key(fields.key('response'))}"
        answer = _answer(fields, "response", strip=answers)
        if fields.has("reasoning") and fields.text("reasoning"):
            answer = [{"reasoning_content": fields.text("reasoning"), **answer[0]}, *answer[1:]]
        turns = prompt + answer
        if not as_text(turns).text.strip():  # such as a row of totals
            raise BadRecord(f"its {layout} are both empty.")
        return _labelled(turns, fields), layout
    if "text" in fields.keys:
        return Text(fields.text("text")), "text"
    if "messages" in fields.keys:
        return fields.turns("messages"), "messages"
    keys = ", ".join(shown(key) for key in list(fields.row)[:30])
    raise NoLayout(f"no layout that we know has the keys {keys}." if keys else "it has no keys.")


def _conversation_in(row: dict[str, Any]) -> str | None:
    if len(row) == 1:
        return None
    record = read_row(row, chat=True)[0]
    return None if isinstance(record, Text) else as_text(record).text


def _labelled(turns: Conversation, fields: Fields) -> Conversation:
    """Data for KTO holds bad answers too, with a `label` of false."""
    if fields.has("label") and is_false(fields.value("label")):
        return as_context(turns)
    return turns


def _prompt(fields: Fields) -> tuple[Conversation, bool]:
    """The turns before the answer, and whether they came as a transcript that ends mid-line."""
    asks = "prompt" if "prompt" in fields.keys else "context"
    if _holds_turns(fields.value(asks)):
        return _framed(fields.turns(asks), fields), False
    text = fields.text(asks)
    if asks == "prompt" and fields.has("context"):
        if [plain_key(fields.key(part)) for part in ("prompt", "context")] == ["user", "input"]:
            raise NoLayout('"user" could be the prompt, or the name of whoever wrote "input".')
        text = "\n\n".join(filter(None, [text, fields.text("context")]))
    if fields.has("passage"):  # on a line before the question, as `eval` has it
        text = "\n".join(filter(None, [fields.text("passage"), text]))
    if is_transcript(text) and text.rstrip().endswith("\nAssistant:"):
        return _framed(read_transcript(text)[:-1], fields), True
    return _framed([*_history(fields), turn("user", text)], fields), False


def _history(fields: Fields) -> Conversation:
    if not (history := from_cell(fields.value("history"))):
        return []
    if _holds_turns(history):
        return fields.turns("history")
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise BadRecord('"history" must be a list of turns, or of [question, answer] pairs.')
    return [
        turn(role, text_of(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer(fields: Fields, part: str, strip: bool) -> Conversation:
    value = fields.value(part)
    if _holds_turns(value):
        return fields.turns(part)
    if is_turn(value := from_cell(value)):
        return read_turns([value], fields.key(part))
    return [turn("assistant", fields.text(part).strip() if strip else fields.text(part))]


def _preference(fields: Fields) -> Preference:
    prompt, strip = list[Any](), False
    if fields.has("prompt") or fields.has("context"):
        prompt, strip = _prompt(fields)
    elif fields.has("messages"):
        prompt = _framed(fields.turns("messages"), fields)
    chosen, rejected = (
        fields.turns(part)
        if not prompt and is_transcript(str(fields.value(part)))
        else _answer(fields, part, strip)
        for part in ("chosen", "rejected")
    )
    if chosen[0]["role"] != "assistant":  # each half repeats the whole conversation
        last = min(len(chosen), len(rejected)) - 1
        shared = next((i for i in range(last) if chosen[i] != rejected[i]), last)
        repeats = all(t in chosen[:shared] for t in prompt if t["role"] != "system")
        prompt = _framed(chosen[:shared], fields) if repeats else prompt + chosen[:shared]
        chosen, rejected = chosen[shared:], rejected[shared:]
    if not prompt or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
        raise BadRecord('"chosen" and "rejected" must be two answers to one prompt.')
    return Preference(prompt, chosen, rejected)


def _framed(turns: Conversation, fields: Fields) -> Conversation:
    system = fields.text("system") if fields.has("system") else ""
    return with_system(turns, system, fields.value("tools"))


def _holds_turns(value: Any) -> bool:
    value = from_cell(value)
    return isinstance(value, list) and bool(value) and is_turn(value[0])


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
