import math
import random
from collections import Counter
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from tests.course.marks import right, wrong


def replace(ids, pair, new):
    out, i = [], 0
    while i < len(ids):
        found = tuple(ids[i : i + 2]) == pair
        out.append(new if found else ids[i])
        i += 1 + found
    return out


@right("tokenizer")
class WholeText:
    pick, errors = max, "replace"

    def __init__(self, text, vocab_size):
        self.merges, self.vocab = {}, {i: bytes([i]) for i in range(256)}
        ids = list(text.encode())
        while len(self.vocab) < vocab_size and (counts := Counter(pairwise(ids))):
            pair = type(self).pick(counts, key=counts.get)
            self.merges[pair] = new = len(self.vocab)
            self.vocab[new] = self.vocab[pair[0]] + self.vocab[pair[1]]
            ids = replace(ids, pair, new)

    def encode(self, text):
        ids = list(text.encode())
        while known := [pair for pair in pairwise(ids) if pair in self.merges]:
            pair = min(known, key=self.merges.get)
            ids = replace(ids, pair, self.merges[pair])
        return ids

    def decode(self, ids):
        return b"".join(map(self.vocab.__getitem__, ids)).decode(errors=self.errors)


@right("tokenizer")
class SpacesStandAlone(WholeText):
    def __init__(self, text, vocab_size):
        self.merges, self.vocab = {}, [bytes([i]) for i in range(256)]
        words = [list(word.encode()) for word in text.split()]
        for new in range(256, vocab_size):
            pair = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0]
            self.merges[pair] = new
            self.vocab.append(b"".join(self.vocab[i] for i in pair))
            words = [replace(word, pair, new) for word in words]


@wrong("tokenizer", "vocab_size - 256")
class MergesOnTop(WholeText):
    def __init__(self, text, vocab_size):
        super().__init__(text, 256 + vocab_size)


@wrong("tokenizer", "throws it away")
class SplitsOnSpaces(WholeText):
    def encode(self, text):
        return super().encode(" ".join(text.split()))


@wrong("tokenizer", 'errors="replace"')
class Strict(WholeText):
    errors = "strict"


@wrong("tokenizer", "hardly shorten")
class Rarest(WholeText):
    pick = min


@wrong("tokenizer", "span several tokens")
class TokenByToken(WholeText):
    def decode(self, ids):
        return "".join(self.vocab[i].decode(errors="ignore") for i in ids)


def cut(stream, starts, seq_len, shift=1):
    x = torch.stack([stream[s : s + seq_len] for s in starts])
    return x, torch.stack([stream[s + shift : s + shift + seq_len] for s in starts])


@right("batch")
def whole_rows(stream, batch_size, seq_len):
    rows = torch.randperm((len(stream) - 1) // seq_len)[:batch_size]
    return cut(stream, rows * seq_len, seq_len)


@right("batch")
def by_unfolding(stream, batch_size, seq_len):
    windows = stream.unfold(0, seq_len + 1, 1)
    chosen = windows[random.choices(range(len(windows)), k=batch_size)]
    return [chosen[:, :-1], chosen[:, 1:]]


@wrong("batch", "never targets")
def too_careful(stream, batch_size, seq_len):
    return cut(stream, torch.randint(len(stream) - seq_len - 1, (batch_size,)), seq_len)


@wrong("batch", "past the end")
def too_bold(stream, batch_size, seq_len):
    return cut(stream, torch.randint(len(stream) - seq_len + 1, (batch_size,)), seq_len)


@wrong("batch", "follows its input")
def unshifted(stream, batch_size, seq_len):
    return cut(stream, torch.randint(len(stream) - seq_len, (batch_size,)), seq_len, shift=0)


@wrong("batch", "do not set the seed")
def seeds_inside(stream, batch_size, seq_len):
    torch.manual_seed(0)
    return whole_rows(stream, batch_size, seq_len)


@right("train")
def with_a_scheduler(model, next_batch, steps, lr, clear=True, limit=1.0):
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1)
    history = []
    for _ in range(steps):
        if clear:
            model.zero_grad()
        x, y = next_batch()
        loss = F.cross_entropy(model(x).transpose(1, 2), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        schedule.step()
        history.append(loss.detach())
    return history


@right("train")
def with_a_cosine(model, next_batch, steps, lr, groups=None):
    optimizer = torch.optim.AdamW([{"params": [w]} for w in model.parameters()], lr)
    history = []
    for i, (x, y) in enumerate([next_batch() for _ in range(steps)]):
        for group in optimizer.param_groups[:groups]:
            group["lr"] = lr * min(10 * i / steps, (1 + math.cos(math.pi * i / steps)) / 2)
        loss = -model(x).log_softmax(-1).gather(-1, y[..., None]).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


@wrong("train", "still holds the one before")
def never_clears(model, next_batch, steps, lr):
    return with_a_scheduler(model, next_batch, steps, lr, clear=False)


@wrong("train", "unclipped")
def never_clips(model, next_batch, steps, lr):
    return with_a_scheduler(model, next_batch, steps, lr, limit=math.inf)


@wrong("train", "for each group")
def first_group(model, next_batch, steps, lr):
    return with_a_cosine(model, next_batch, steps, lr, groups=1)


@wrong("train", "every step has new rows")
def one_batch(model, next_batch, steps, lr):
    batch = next_batch()
    return with_a_cosine(model, lambda: batch, steps, lr)


@right("sample")
@torch.inference_mode()
def on_a_tensor(model, ids, count, seq_len, temperature):
    tokens = torch.tensor(ids)[None]
    for _ in range(count):
        logits = model(tokens[:, -seq_len:])[:, -1] / temperature
        new = torch.distributions.Categorical(logits=logits).sample()
        tokens = torch.cat([tokens, new[None]], dim=1)
    return tokens[0, len(ids) :].tolist()


@right("sample")
def by_gumbel_noise(model, ids, count, seq_len, temperature, position=-1):
    new = []
    while len(new) < count:
        with torch.no_grad():
            logits = model.eval()(torch.tensor([(ids + new)[-seq_len:]]))[0, position]
        noise = -(-torch.rand_like(logits).log()).log()
        new.append((logits / temperature + noise).argmax().item())
    return new


@wrong("sample", "only the new ids")
def with_the_prompt(model, ids, count, seq_len, temperature):
    return ids + on_a_tensor(model, ids, count, seq_len, temperature)


@wrong("sample", "more than `seq_len`")
def never_crops(model, ids, count, seq_len, temperature):
    return on_a_tensor(model, ids, count, 10_000, temperature)


@wrong("sample", "last position")
def first_position(model, ids, count, seq_len, temperature):
    return by_gumbel_noise(model, ids, count, seq_len, temperature, position=0)


@wrong("sample", "favour the likeliest more")
def multiplies(model, ids, count, seq_len, temperature):
    return on_a_tensor(model, ids, count, seq_len, 1 / temperature)


@wrong("sample", "has no effect")
def ignores_it(model, ids, count, seq_len, temperature):
    return on_a_tensor(model, ids, count, seq_len, 1)


def fit(model, text, s, kind=WholeText, loop=with_a_cosine):
    tokenizer = kind(text, s.vocab_size)
    stream = torch.tensor(tokenizer.encode(text))
    return tokenizer, loop(
        model, lambda: whole_rows(stream, s.batch_size, s.seq_len), s.steps, s.lr
    )


@right("run")
def decodes_it_all(model, text, prompt, s):
    tokenizer, losses = fit(model, text, s)
    ids = tokenizer.encode(prompt)
    return losses, tokenizer.decode(
        ids + on_a_tensor(model, ids, s.count, s.seq_len, s.temperature)
    )


@right("run")
def adds_to_the_prompt(model, text, prompt, s):
    tokenizer, losses = fit(model, text, s, SpacesStandAlone, with_a_scheduler)
    new = by_gumbel_noise(model, tokenizer.encode(prompt), s.count, s.seq_len, s.temperature)
    return [losses, prompt + tokenizer.decode(new)]


@wrong("run", "begin with the prompt")
def only_the_new(model, text, prompt, s):
    losses, written = decodes_it_all(model, text, prompt, s)
    return losses, written[len(prompt) :]


@wrong("run", "Decode the ids")
def returns_ids(model, text, prompt, s):
    tokenizer, losses = fit(model, text, s)
    return losses, on_a_tensor(model, tokenizer.encode(prompt), s.count, s.seq_len, s.temperature)


@wrong("run", "Sample after training")
def samples_first(model, text, prompt, s):
    new = on_a_tensor(model, list(prompt.encode()), s.count, s.seq_len, s.temperature)
    tokenizer, losses = fit(model, text, s)
    return losses, prompt + tokenizer.decode(new)


@wrong("train", "`lr * lr`")
def schedules_the_rate_itself(model, next_batch, steps, lr):
    opt = torch.optim.AdamW(model.parameters(), lr)
    w = max(1, steps // 10)
    sch = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda s: lr * min((s + 1) / w, (steps - s) / max(1, steps - w))
    )
    out = []
    for _ in range(steps):
        x, y = next_batch()
        model.zero_grad()
        loss = F.cross_entropy(model(x).mT, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        opt.step()
        sch.step()
        out.append(loss.item())
    return out


@wrong("tokenizer", "as often as the word occurs")
class DistinctWords(SpacesStandAlone):
    def __init__(self, text, vocab_size):
        super().__init__(" ".join(dict.fromkeys(text.split())), vocab_size)


@wrong("run", "the same batch")
def draws_once(model, text, prompt, s):
    tokenizer = WholeText(text, s.vocab_size)
    batch = whole_rows(torch.tensor(tokenizer.encode(text)), s.batch_size, s.seq_len)
    losses = with_a_cosine(model, lambda: batch, s.steps, s.lr)
    new = on_a_tensor(model, tokenizer.encode(prompt), s.count, s.seq_len, s.temperature)
    return losses, prompt + tokenizer.decode(new)


@wrong("run", "`count` comes before `seq_len`")
def swaps_two_sizes(model, text, prompt, s):
    tokenizer, losses = fit(model, text, s)
    new = on_a_tensor(model, tokenizer.encode(prompt), s.seq_len, s.count, s.temperature)
    return losses, prompt + tokenizer.decode(new)


@wrong("batch", "changed places")
def batch_swapped(stream, batch_size, seq_len):
    every = stream.unfold(0, seq_len + 1, 1)
    rows = every[torch.randint(len(every), (batch_size,))]
    return rows[:, 1:], rows[:, :-1]


@wrong("train", "each number")
def train_clips_values(model, next_batch, steps, lr):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    warm, losses = max(1, steps // 10), []
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = lr * min(
            step / warm, (steps + 1 - step) / (steps + 1 - warm)
        )
        x, y = next_batch()
        loss = F.cross_entropy(model(x).mT, y)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses
