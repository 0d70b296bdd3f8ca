import torch

from tests.course.marks import right, wrong

IGNORE = -100


@right("encode_chat")
def token_by_token(messages, encode, control):
    pairs = []
    for message in messages:
        pairs.append((control[message["role"]], False))
        for token in [*encode(message["content"]), control["end"]]:
            pairs.append((token, message["role"] == "assistant"))
    return tuple(zip(*pairs, strict=True))


@right("encode_chat")
def mask_from_the_ids(messages, encode, control):
    ids = []
    for message in messages:
        ids += [control[message["role"]], *encode(message["content"]), control["end"]]
    mask, answering = [], 0
    for token in ids:
        mask.append(answering)
        answering = int(token == control["assistant"] or (answering and token != control["end"]))
    return [ids, mask]


@wrong("encode_chat", "You train the header")
def whole_turns(messages, encode, control):
    ids, mask = [], []
    for message in messages:
        turn = [control[message["role"]], *encode(message["content"]), control["end"]]
        ids += turn
        mask += [message["role"] == "assistant"] * len(turn)
    return ids, mask


@wrong("encode_chat", "never learn to stop", "includes the system's")
def words_only(messages, encode, control):
    ids, mask = [], []
    for message in messages:
        words = encode(message["content"])
        ids += [control[message["role"]], *words, control["end"]]
        mask += [False, *[message["role"] != "user"] * len(words), False]
    return ids, mask


@wrong("encode_chat", "treats it as plain text")
def formats_a_string(messages, encode, control):
    ids, mask = [], []
    for message in messages:
        header, rest = encode(f"<|{message['role']}|>"), encode(message["content"] + "<|end|>")
        ids += header + rest
        mask += [False] * len(header) + [message["role"] == "assistant"] * len(rest)
    return ids, mask


@wrong("encode_chat", "Leading spaces")
def tidies(messages, encode, control):
    return token_by_token(messages, lambda text: encode(text.strip()), control)


def labels(ids, mask):
    return [token if trained else IGNORE for token, trained in zip(ids, mask, strict=True)]


@right("make_row")
def cuts_last(ids, mask, seq_len):
    return ids[:-1][:seq_len], labels(ids, mask)[1:][:seq_len]


@right("make_row")
def by_position(ids, mask, seq_len):
    n = min(seq_len, len(ids) - 1)
    return [ids[:n], [ids[t + 1] if mask[t + 1] else IGNORE for t in range(n)]]


@wrong("make_row", "not the mask")
def mask_of_the_input(ids, mask, seq_len):
    n = min(seq_len, len(ids) - 1)
    return ids[:n], [ids[t + 1] if mask[t] else IGNORE for t in range(n)]


@wrong("make_row", "learn to copy")
def leaves_the_shift_to_the_model(ids, mask, seq_len):
    return ids[:seq_len], labels(ids, mask)[:seq_len]


@wrong("make_row", "`seq_len + 1`", "0 is a real token")
def multiplies(ids, mask, seq_len):
    targets = [token * trained for token, trained in zip(ids, mask, strict=True)]
    return ids[:seq_len][:-1], targets[1:seq_len]


@wrong("make_row", "takes 0 for False")
def and_or(ids, mask, seq_len):
    targets = [(m and t) or IGNORE for t, m in zip(ids, mask, strict=True)]
    return ids[:-1][:seq_len], targets[1:][:seq_len]


def longest(rows):
    return max(len(inputs) for inputs, _ in rows)


@right("pad")
def pads_and_trims(rows, pad_id):
    n = longest(rows)
    return [((x + [pad_id] * n)[:n], (y + [IGNORE] * n)[:n]) for x, y in rows]


@right("pad")
def one_at_a_time(rows, pad_id):
    padded = [[list(x), list(y)] for x, y in rows]
    for x, y in padded:
        while len(x) < longest(rows):
            x.append(pad_id)
            y.append(IGNORE)
    return padded


@wrong("pad", "trained to write padding")
def pads_both_alike(rows, pad_id):
    return [[side + [pad_id] * (longest(rows) - len(side)) for side in row] for row in rows]


@wrong("pad", "hide the real end")
def then_hides_the_padding(rows, pad_id):
    return [
        (x, [IGNORE if t == pad_id else t for t in y]) for x, y in pads_both_alike(rows, pad_id)
    ]


@wrong("pad", "no embedding")
def ignores_both(rows, pad_id):
    return pads_both_alike(rows, IGNORE)


@wrong("encode_chat", "each character")
def counts_characters(messages, encode, control):
    ids, mask = [], []
    for m in messages:
        ids += [control[m["role"]], *encode(m["content"]), control["end"]]
        mask += [False] + [m["role"] == "assistant"] * (len(m["content"]) + 1)
    return ids, mask


@right("make_row")
def on_tensors(ids, mask, seq_len):
    n = min(seq_len, len(ids) - 1)
    return ids[:n], torch.tensor(ids).masked_fill(~torch.tensor(mask), IGNORE)[1 : n + 1].tolist()


@wrong("make_row", "one target too few")
def ends_both_slices_alike(ids, mask, seq_len):
    labels = [t if k else IGNORE for t, k in zip(ids, mask, strict=True)]
    return ids[:-1][:seq_len], labels[1:seq_len]


@wrong("pad", "a row is a pair")
def measures_the_pair(rows, pad_id):
    w = max(len(r) for r in rows)
    return [(x + [pad_id] * (w - len(x)), y + [IGNORE] * (w - len(y))) for x, y in rows]


@wrong("pad", "your targets are not")
def measures_too_late(rows, pad_id):
    w, out = max(len(x) for x, _ in rows), []
    for x, y in rows:
        x = x + [pad_id] * (w - len(x))
        y = y + [IGNORE] * (w - len(x))
        out.append((x, y))
    return out


@wrong("pad", "a row is a pair")
def pad_length_of_the_pair(rows, pad_id):
    n = max(len(row) for row in rows)
    return [((x + [pad_id] * n)[:n], (y + [IGNORE] * n)[:n]) for x, y in rows]
