"""From one row to a record. The row's keys say which layout it has, or else `--columns` does."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from companion.data.records import (
    BadRecord,
    Conversation,
    Preference,
    Record,
    Text,
    UnderUnknownHeader,
    as_text,
    listed,
    plain_key,
    shown,
    text_of,
    with_plain_keys,
)
from companion.data.turns import (
    REASONING_KEYS,
    from_cell,
    holds_turns,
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
        """Whether the part has a value. A table of several layouts fills its gaps with nulls."""
        return any(self.row[key] is not None for key in self.keys.get(part, []))

    def key(self, part: str) -> str:
        """The key that holds the part, which now counts as used."""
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
    """Whether these keys are enough for a record."""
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
    except BadRecord:  # beside `messages` or `text`, the other keys may be only notes
        plain = {key: row[key] for key in ("messages", "text") if row.get(key) is not None}
        if not plain:
            raise
        fields = Fields(plain)
        record, layout = _richest(fields, chat)
    return record, NAMES.get(layout, layout), [key for key in row if key not in fields.used]


def _richest(fields: Fields, chat: bool) -> tuple[Record, str]:
    """The record that uses most of the row, and its layout."""
    if fields.has("text") and not chat and fields.row.get("messages") is None:
        text = fields.text("text")
        other = read_row(fields.row, chat=True)[0] if len(fields.row) > 1 else Text(text)
        conversation = None if isinstance(other, Text) else as_text(other).text
        return Text(text, as_conversation=conversation), "text"
    if fields.has("chosen") or fields.has("rejected"):
        return _preference(fields), "preference pairs"
    asks = "prompt" if "prompt" in fields.keys else "context"
    if fields.has("messages"):
        turns = _with_system(fields.turns("messages"), fields)
        layout = plain_key(fields.key("messages"))
    elif asks in fields.keys and "response" in fields.keys:
        prompt, is_transcribed = _prompt(fields)
        layout = f"{plain_key(fields.key(asks))} and {plain_key(fields.key('response'))}"
        answer = _answer(fields, "response", strip=is_transcribed)
        if fields.has("reasoning") and fields.text("reasoning"):
            answer[0] = {"reasoning_content": fields.text("reasoning"), **answer[0]}
        turns = prompt + answer
        if not as_text(turns).text.strip():  # such as a row of totals
            raise BadRecord(f"its {layout} are both empty.")
    elif "text" in fields.keys:
        return Text(fields.text("text")), "text"
    elif "messages" in fields.keys:
        return fields.turns("messages"), "messages"
    else:
        keys = listed(fields.row)
        raise NoLayout(
            f"no layout that we know has the keys {keys}." if keys else "it has no keys."
        )
    if fields.has("label") and is_false(fields.value("label")):  # a bad answer, in data for KTO
        turns = as_context(turns)
    return turns, layout


def _prompt(fields: Fields) -> tuple[Conversation, bool]:
    """The turns before the answer, and whether they are a transcript that ends in `Assistant:`."""
    asks = "prompt" if "prompt" in fields.keys else "context"
    if holds_turns(fields.value(asks)):
        return _with_system(fields.turns(asks), fields), False
    text = fields.text(asks)
    if asks == "prompt" and fields.has("context"):
        if [plain_key(fields.key(part)) for part in ("prompt", "context")] == ["user", "input"]:
            raise NoLayout('"user" could be the prompt, or the name of whoever wrote "input".')
        text = "\n\n".join(filter(None, [text, fields.text("context")]))
    if fields.has("passage"):  # on a line before the question, as `eval` has it
        text = "\n".join(filter(None, [fields.text("passage"), text]))
    if is_transcript(text) and text.rstrip().endswith("\nAssistant:"):
        return _with_system(read_transcript(text)[:-1], fields), True
    return _with_system([*_history(fields), turn("user", text)], fields), False


def _history(fields: Fields) -> Conversation:
    history = from_cell(fields.value("history"))
    if not history:
        return []
    if holds_turns(history):
        return fields.turns("history")
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise BadRecord('"history" must be a list of turns, or of [question, answer] pairs.')
    return [
        turn(role, text_of(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer(fields: Fields, part: str, strip: bool) -> Conversation:
    value = from_cell(fields.value(part))
    if holds_turns(value):
        return fields.turns(part)
    if is_turn(value):
        return read_turns([value], fields.key(part))
    return [turn("assistant", fields.text(part).strip() if strip else fields.text(part))]


def _preference(fields: Fields) -> Preference:
    """A pair, whose prompt has a key of its own or is what both halves begin with."""
    prompt, strip = list[Any](), False
    if fields.has("prompt") or fields.has("context"):
        prompt, strip = _prompt(fields)
    elif fields.has("messages"):
        prompt = _with_system(fields.turns("messages"), fields)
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
        prompt = _with_system(chosen[:shared], fields) if repeats else prompt + chosen[:shared]
        chosen, rejected = chosen[shared:], rejected[shared:]
    if not prompt or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
        raise BadRecord('"chosen" and "rejected" must be two answers to one prompt.')
    return Preference(prompt, chosen, rejected)


def _with_system(turns: Conversation, fields: Fields) -> Conversation:
    system = fields.text("system") if fields.has("system") else ""
    return with_system(turns, system, fields.value("tools"))


class Columns:
    """The columns for each part, from pairs such as `prompt=q`. A part may be named twice."""

    def __init__(self, pairs: Sequence[str], part_of: Mapping[str, str] = PART_OF) -> None:
        self.sources: dict[str, list[str]] = {}
        for pair in (one for some in pairs for one in re.split(r",(?=[^,=]+=)", some)):
            name, _, column = pair.partition("=")
            part = part_of.get(plain_key(name))
            if not column.strip():
                raise CompanionError(
                    f"`{shown(pair)}` should look like PART=COLUMN, as in prompt=q."
                )
            if not part:
                hint = did_you_mean(name, dict.fromkeys(part_of.values()))
                raise CompanionError(f"A record has no part `{name}`: write PART=COLUMN. {hint}")
            self.sources.setdefault(part, []).append(column.strip())
        self.wanted = {plain_key(column) for some in self.sources.values() for column in some}

    def fit(self, keys: Iterable[str]) -> bool:
        """Whether a row with these keys can be read."""
        return self.wanted <= set(map(plain_key, keys)) if self.sources else has_layout(keys)

    def cells(self, row: dict[str, Any]) -> dict[str, list[Any]]:
        """The row's values for each part."""
        plain = with_plain_keys(row)
        if missing := self.wanted - set(plain):
            raise BadRecord(f"there is no column {shown(min(missing))}, only {listed(row)}.")
        return {
            part: [row.get(name, plain[plain_key(name)]) for name in names]
            for part, names in self.sources.items()
        }

    def apply(self, row: Any) -> Any:
        """The row with the parts as its keys, if any were named."""
        if not self.sources or not isinstance(row, dict):
            return row
        cells = self.cells(row)
        return {part: _joined(cells[part], names[0]) for part, names in self.sources.items()}


def _joined(values: list[Any], name: str) -> Any:
    """Several columns, or a list of strings such as a story's sections, make paragraphs."""
    if len(values) == 1 and not _is_strings(values[0]):
        return values[0]
    items = [item for value in values for item in (value if _is_strings(value) else [value])]
    return "\n\n".join(text_of(item, name) for item in items if item not in (None, ""))


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def suggestion(row: dict[str, Any]) -> str:
    """For a row of no known layout, the `--columns` to try, with the row's own keys in it."""
    by_length = sorted(row, key=lambda key: -len(str(row[key])))
    texts = [key for key in by_length if isinstance(row[key], str) or _is_strings(row[key])]
    chats = [key for key in row if isinstance(row[key], list) and holds_turns(row[key])]
    bulk = by_length[0] if row else ""
    if not chats and bulk not in texts and isinstance(row.get(bulk), dict | list):
        return (
            f'Most of it is nested inside "{shown(bulk)}". Flatten it to one object for each '
            "record, and say which key is which with --columns text=KEY, or "
            "--columns prompt=KEY,response=KEY."
        )
    if isinstance(row, UnderUnknownHeader) and not all(map(_could_be_a_name, row)):
        by_number = "text=1" if len(row) < 2 else "prompt=1,response=2"
        return (
            "The first line does not look like a header. Add one or, if the table has none, "
            f"name its columns by number, as in --columns {by_number}."
        )

    mappings = [f"messages={chats[0]}" if chats else f"text={texts[0] if texts else 'COLUMN'}"]
    if len(texts) > 1 and not chats:  # a key with a known name keeps its part
        by_part = {PART_OF.get(plain_key(key)): key for key in reversed(row) if key in texts}
        known = [by_part[part] for part in ("prompt", "response") if part in by_part]
        longest = [key for key in texts if key not in known][: 2 - len(known)]
        others = [key for key in row if key in longest]
        prompt, response = by_part.get("prompt") or others[0], by_part.get("response") or others[-1]
        mappings.append(f"prompt={prompt},response={response}")
    quoted = [m if re.fullmatch(r"[\w=,.-]+", m) else f'"{shown(m, 100)}"' for m in mappings]
    advice = (
        f"Say which column is which, as in --columns {' or --columns '.join(quoted)}. In a "
        f"recipe, that is data.columns={quoted[-1]}."
    )
    if isinstance(row, UnderUnknownHeader):
        advice += (
            " If those keys are really the first record, and the table has no header, give the "
            "columns by number instead: 1, 2 and so on."
        )
    return advice


def _could_be_a_name(cell: str) -> bool:
    """Whether it has at most three words, and is no number or sentence."""
    return bool(re.fullmatch(r"[^\W\d][\w.()/:#-]*( [\w()/:#-]+){,2}", cell)) and cell[-1] != "."
