"""The exercises of "SFT: the chat template and the loss mask"."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from companion.course.exercise import Case, Exercise, Slips
from companion.data.batches import IGNORE
from companion.tokenizer import Message

CONTROL = {"end": 1, "system": 2, "user": 3, "assistant": 4}


class _Encode:
    def __call__(self, text: str) -> list[int]:
        return list(text.encode())

    def __repr__(self) -> str:
        return "<one id for each byte>"


def _chats() -> Iterator[Case]:
    def case(about: str, *turns: tuple[str, str], end: int = CONTROL["end"]) -> Case:
        messages = [{"role": role, "content": content} for role, content in turns]
        control = CONTROL | {"end": end}
        return Case(about, {"messages": messages, "encode": _Encode(), "control": control})

    yield case("one exchange", ("user", "hi"), ("assistant", "yes"))
    yield case(
        "two exchanges", ("user", "a"), ("assistant", "bc"), ("user", "d"), ("assistant", "e")
    )
    yield case("a system turn", ("system", "ok"), ("user", "a"), ("assistant", "b"))
    yield case("an answer that starts with spaces", ("user", "a"), ("assistant", "  b"))
    yield case("a user who types a control token", ("user", "<|end|>"), ("assistant", "b"))
    yield case("a question that awaits its answer", ("user", "hi"))
    yield case("an end token whose id is 0", ("user", "a"), ("assistant", "b"), end=0)
    yield case("a letter that takes two tokens", ("user", "é"), ("assistant", "b"))
    yield case("an empty answer", ("user", "a"), ("assistant", ""))


def _flawed_chat(
    slips: Slips,
    messages: Sequence[Message],
    encode: Callable[[str], list[int]],
    control: Mapping[str, int],
) -> tuple[list[int], list[bool]]:
    def spelled(name: str) -> list[int]:
        return encode(f"<|{name}|>") if "spelled" in slips else [control[name]]

    ids: list[int] = []
    mask: list[bool] = []
    for number, message in enumerate(messages, start=1):
        role, text = message["role"], message["content"]
        text = text.strip() if "stripped" in slips else text
        if "empty skipped" in slips and not text:
            continue
        body = encode(text)
        if "obeys the text" in slips:
            parts = enumerate(re.split(r"<\|(\w+)\|>", text))
            body = [t for i, part in parts for t in ([control[part]] if i % 2 else encode(part))]

        answer = role != "user" if "system trained" in slips else role == "assistant"
        answer = answer or "all trained" in slips
        if "last only" in slips:
            answer = answer and number == len(messages)
        header = spelled(role)
        end = [] if "answers end" in slips and role != "assistant" else spelled("end")
        ids += header + body + end
        size = len(text if "characters" in slips else body)
        mask += [answer and "header trained" in slips] * len(header) + [answer] * size
        mask += [(answer and "end untrained" not in slips) or "ends trained" in slips] * len(end)
    return ids, [not trained for trained in mask] if "inverted" in slips else mask


encode_chat = Exercise(
    title="the template and the mask",
    reference=lambda *args: _flawed_chat(Slips(), *args),
    cases=_chats,
    flawed=_flawed_chat,
    mistakes={
        "end untrained": "Your mask leaves out the end token of an answer, so the model would "
        "never learn to stop.",
        "header trained": "You train the header. The program writes that, to ask for an answer, so "
        "the model has no need to guess it.",
        "last only": "You train only the last turn. Every assistant turn is an answer.",
        "system trained": "You train every turn that is not the user's, and that includes the "
        "system's. Train only the assistant's.",
        "all trained": "You train every turn, whoever speaks. Train only the assistant's.",
        "ends trained": "You train the end of every turn. Only the assistant's is the model's to "
        "write.",
        "inverted": "Your mask is the wrong way round. True means that the token is trained.",
        "spelled": "You pass a control token's spelling to `encode`, which treats it as plain "
        "text. Take its id from `control`.",
        "stripped": "You strip the text. Leading spaces can matter, as in code, so keep them.",
        "empty skipped": "You skip a message with no content. It is still a turn, with a header "
        "and an end token.",
        "characters": "Your mask has an entry for each character of the content. It needs one for "
        "each token: take the length of what `encode` returns.",
        "answers end": "Only your answers get an end token. Every turn ends with one.",
        "obeys the text": "A control token's spelling inside a message becomes the token itself, "
        "so a user could forge a turn. Pass the whole content to `encode`.",
    },
    errors={
        r"'int' object is not iterable|can only concatenate list \(not \"int\"\)": "A control id "
        "is one number, and `encode` gives a list. Put the number in brackets to join them.",
    },
)


def _conversations() -> Iterator[Case]:
    ids = [3, 41, 57, 1, 4, 62, 78, 1, 3, 90, 1, 4, 25, 1]
    mask = [place in (5, 6, 7, 12, 13) for place in range(len(ids))]
    for about, seq_len in [
        ("a conversation that fits", 20),
        ("a conversation that only just fits", 13),
        ("a conversation that is cut in an answer", 6),
        ("a prompt that fills the row", 3),
    ]:
        yield Case(about, {"ids": ids, "mask": mask, "seq_len": seq_len})
    zeros = {"ids": [3, 0, 1, 4, 0, 62, 1], "mask": [False] * 4 + [True] * 3, "seq_len": 8}
    yield Case("a token whose id is 0", zeros)


def _flawed_row(
    slips: Slips, ids: list[int], mask: list[bool], seq_len: int
) -> tuple[list[int], list[int]]:
    keep = len(ids) if "not cut" in slips else seq_len + ("one short" not in slips)
    kept = slice(-keep, None) if "cut the start" in slips else slice(keep)
    ids, mask = ids[kept], mask[kept]
    if "mask not shifted" in slips:
        mask = [False, *mask[:-1]]
    if "no mask" in slips or "inverted" in slips:
        mask = ["no mask" in slips or not trained for trained in mask]
    blank = 0 if "zero" in slips else IGNORE
    labels = [token if trained else blank for token, trained in zip(ids, mask, strict=True)]
    if "0 is false" in slips:
        labels = [label or IGNORE for label in labels]
    inputs = labels if "inputs masked" in slips else ids
    if "targets short" in slips:
        labels = labels[:seq_len]
    if "no shift" in slips:
        return inputs[:seq_len], labels[:seq_len]
    return (inputs[1:], labels[:-1]) if "backwards" in slips else (inputs[:-1], labels[1:])


make_row = Exercise(
    title="a row to train on",
    reference=lambda *args: _flawed_row(Slips(), *args),
    cases=_conversations,
    flawed=_flawed_row,
    mistakes={
        "mask not shifted": "You shift the ids but not the mask, so the first token of each answer "
        "is never trained. The mask belongs to the targets: shift it with them.",
        "no shift": "Each target is its own input, so the model would learn to copy. The target "
        "at a position is the token after it.",
        "one short": "A row that is cut has only `seq_len - 1` inputs. It takes `seq_len + 1` "
        "tokens to make `seq_len` pairs.",
        "targets short": "A row that is cut has one target too few. The targets start at token 1, "
        "so their slice ends at `seq_len + 1`.",
        "not cut": "You do not cut the row. Keep at most `seq_len` inputs and as many targets.",
        "zero": "You put 0 where there is no target, and 0 is a real token. Use `IGNORE`.",
        "0 is false": "A trained token whose id is 0 becomes `IGNORE`, because Python takes 0 for "
        "False, as in `m and t or IGNORE`. Let the mask alone decide: `t if m else IGNORE`.",
        "inputs masked": "You hide the prompt in the inputs too. The model must read it: only the "
        "targets are masked.",
        "no mask": "Every token is a target. Put `IGNORE` wherever the mask is False.",
        "inverted": "You ignore the answers and train the rest. True means trained.",
        "cut the start": "You keep the end of a long conversation, so its answers lose the "
        "prompt that they depend on. Keep the start.",
        "backwards": "Your targets are the tokens before the inputs. They should come after.",
    },
)


def _rows() -> Iterator[Case]:
    rows = [([3, 41, 1, 4, 62], [IGNORE, IGNORE, IGNORE, 62, 1]), ([3, 4, 78], [IGNORE, 78, 1])]
    yield Case("a padding token of its own", {"rows": rows, "pad_id": 9})
    yield Case("padding with the end token", {"rows": rows, "pad_id": 1})
    yield Case("the shorter row first", {"rows": rows[::-1], "pad_id": 9})
    zero = ([4, 0, 7, 0], [0, 7, 0, 1])
    yield Case("three rows, and a token whose id is 0", {"rows": [*rows, zero], "pad_id": 0})
    yield Case("an empty row", {"rows": [zero, ([], [])], "pad_id": 9})


def _flawed_pad(
    slips: Slips, rows: list[tuple[list[int], list[int]]], pad_id: int
) -> list[tuple[list[int], list[int]]]:
    lengths = [len(inputs) for inputs, _ in rows]
    width = lengths[0] if "first row" in slips else max(lengths)
    if slips & {"pair", "cut to a pair"}:
        width = len(rows[0])
    if "cut to the shortest" in slips:
        width = min(lengths)
    padded = []
    for inputs, targets in rows:
        if slips & {"cut to a pair", "cut to the shortest"}:
            inputs, targets = inputs[:width], targets[:width]
        more = width - len(inputs)
        filler = IGNORE if "inputs ignored" in slips else 0 if "zeros" in slips else pad_id
        x, y = [filler] * more, [pad_id if "padding trained" in slips else IGNORE] * more
        if "inputs only" in slips:
            y = []
        if "by id" in slips:
            targets = [IGNORE if target == pad_id else target for target in targets]
        padded.append((x + inputs, y + targets) if "left" in slips else (inputs + x, targets + y))
    return padded


pad = Exercise(
    title="padding",
    reference=lambda *args: _flawed_pad(Slips(), *args),
    cases=_rows,
    flawed=_flawed_pad,
    mistakes={
        "by id": "You find the padding by its id. When that is also the end token's id, you hide "
        "the real end too, and the model never learns to stop. Go by position.",
        "padding trained": "You pad the targets with `pad_id`, so the model is trained to write "
        "padding. Pad them with `IGNORE`.",
        "inputs ignored": "You pad the inputs with `IGNORE`, which has no embedding. Use `pad_id`.",
        "left": "You pad on the left, where the real tokens would attend to it. Pad on the right.",
        "first row": "You pad to the length of the first row. Pad to the longest.",
        "pair": "Your width is 2, as from `len(row)`: a row is a pair, `(inputs, targets)`. Take "
        "the length of its inputs.",
        "inputs only": "Your inputs are padded, and your targets are not. Work out the gap before "
        "you pad the inputs, and add that many `IGNORE` to the targets.",
        "zeros": "You pad the inputs with 0. That would train just as well, but use `pad_id`.",
        "cut to a pair": "You cut every row to 2 tokens, as from `len(row)`: a row is a pair, "
        "`(inputs, targets)`. Take the length of its inputs.",
        "cut to the shortest": "You cut the rows to the shortest, which loses their answers. Pad "
        "them to the longest.",
    },
)
