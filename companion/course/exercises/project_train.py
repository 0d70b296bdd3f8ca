"""The stages of "Project: your own training script".

The specification leaves the design free, so each check watches the answer at work and reports the
first requirement that it breaks. A diagnosis states what was seen, and only suggests a cause.
"""

import re
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises import _project_train_watching as watching

Pair = tuple[int, int]


def _merged(ids: list[int], pair: Pair, new: int) -> list[int]:
    out: list[int] = []
    for token in ids:
        if out and (out[-1], token) == pair:
            out[-1] = new
        else:
            out.append(token)
    return out


class _Tokenizer:
    def __init__(self, text: str, vocab_size: int, slips: Slips = frozenset()) -> None:
        self.slips, self.pieces = slips, [bytes([byte]) for byte in range(256)]
        self.merges: list[tuple[Pair, int]] = []
        counts = Counter(self.words(text))
        spelled = {word: list(word.encode()) for word in counts}
        size = vocab_size + 256 * ("too many" in slips) - ("gaps" in slips)
        for new in range(256, size):
            pairs: Counter[Pair] = Counter()
            for word, ids in spelled.items():
                for pair in pairwise(ids):
                    pairs[pair] += 1 if "words once" in slips else counts[word]
            best = (min if "weak" in slips else max)(pairs, key=pairs.__getitem__, default=(0, 0))
            self.merges.append((best, new))
            self.pieces.append(self.pieces[best[0]] + self.pieces[best[1]])
            spelled = {word: _merged(ids, best, new) for word, ids in spelled.items()}

    def words(self, text: str) -> list[str]:
        return text.split() if "spaces" in self.slips else re.findall(r" ?\w+|\W", text)

    def encode(self, text: str) -> Any:
        words = self.words(text)
        spelled = {word: list(word.encode()) for word in words}
        for pair, new in [] if "no merges" in self.slips else self.merges:
            spelled = {word: _merged(ids, pair, new) for word, ids in spelled.items()}
        if "not ids" in self.slips:
            return [spelled[word] for word in words]
        return [token for word in words for token in spelled[word]]

    def decode(self, ids: list[int]) -> Any:
        pieces = [self.pieces[token] for token in ids]
        if "round trip" in self.slips:
            return b"".join(pieces)
        if "unseen" in self.slips:
            return "".join(piece.decode(errors="replace") for piece in pieces)
        return b"".join(pieces).decode(errors="replace")


tokenizer = Exercise(
    title="stage 1, the tokenizer",
    reference=_Tokenizer,
    cases=lambda: [Case("a short English text", {"vocab_size": 280})],
    flawed=lambda slips, text, vocab_size: _Tokenizer(text, vocab_size, slips),
    mistakes={
        "not ids": "`encode` should return one flat list of Python ints.",
        "too many": "`encode` gives an id that the model has no row for. The 256 bytes count "
        "towards `vocab_size`, so there is room for `vocab_size - 256` merges.",
        "spaces": "Spaces or line breaks do not come back as they were. If you split the text into "
        "words, keep what lies between them: `str.split` throws it away.",
        "round trip": "`decode(encode(text))` is not the training text. It should be the same str: "
        "join the bytes of all the tokens, in order, and decode those.",
        "unseen": "A text with new characters does not come back. Start from UTF-8 bytes, and join "
        "all the tokens' bytes before you decode, since one character can span several tokens.",
        "gaps": "Some id below `vocab_size` cannot be decoded, and the model may sample any of "
        "them. Go on merging until there are exactly `vocab_size` tokens.",
        "no merges": "`encode` gives one id for each byte, so no merge is ever applied.",
        "words once": "You merge the pair that is in the most distinct words, which is not the "
        "most frequent in the text. Count each word's pairs as often as the word occurs.",
        "weak": "Your tokens hardly shorten the training text. Merge the most frequent pair, count "
        "a word as often as it occurs, and have `encode` apply all the merges in their order.",
    },
    errors={
        r"^UnicodeDecodeError": "These bytes are not whole characters, and a model can sample such "
        'bytes. Join all the bytes first, and decode them with `errors="replace"`.',
    },
    observe=watching.tokenizer,
    gradients=False,
    seconds=20,
)


def _flawed_batch(slips: Slips, stream: Tensor, batch_size: int, seq_len: int) -> Any:
    places = len(stream) - seq_len - ("unused" in slips)
    starts = torch.randint(places, (1 if "same rows" in slips else batch_size, 1))
    if "same batch" in slips:
        starts = torch.arange(batch_size)[:, None]
    index = starts.expand(batch_size, 1) + torch.arange(seq_len - ("shape" in slips))
    if "scattered" in slips:
        index = torch.randint(places, index.shape)
    inputs, targets = stream[index], stream[index + ("not shifted" not in slips)]
    if "swapped" in slips:
        inputs, targets = targets, inputs
    return (inputs.float(), targets.float()) if "not tensors" in slips else (inputs, targets)


batch = Exercise(
    title="stage 2, a batch",
    reference=lambda *args: _flawed_batch(Slips(), *args),
    cases=lambda: [Case("many batches from 21 tokens", {"batch_size": 3, "seq_len": 4})],
    flawed=_flawed_batch,
    mistakes={
        "not tensors": "Return a pair of tensors, `(inputs, targets)`, of dtype `torch.long`.",
        "shape": "The inputs and the targets should both have the shape `(batch_size, seq_len)`. A "
        "row takes `seq_len + 1` tokens from the stream, so that many must be left.",
        "scattered": "A row of inputs is not a run of neighbouring tokens. Draw only its start at "
        "random.",
        "not shifted": "Each target should be the token that follows its input in the stream.",
        "swapped": "Your targets come one token before your inputs. Have the two changed places? "
        "Return `(inputs, targets)`, with the targets one token later.",
        "same batch": "Every call gives the same batch. Draw new starts each time, and do not set "
        "the seed inside the function.",
        "same rows": "All the rows of a batch are the same. Draw a start for each.",
        "unused": "Some tokens are never targets. The last row that fits starts at "
        "`len(stream) - seq_len - 1`, and `torch.randint(n, ...)` stops at `n - 1`.",
    },
    errors={
        r"stack expects each tensor|out of bounds|expected sequence of length": "A row runs past "
        "the end of the stream. The last start that fits is `len(stream) - seq_len - 1`.",
    },
    observe=watching.batch,
    gradients=False,
)


def _flawed_train(
    slips: Slips, model: nn.Module, next_batch: Callable[[], Any], steps: int, lr: float
) -> list[Any]:
    kind = torch.optim.SGD if "not AdamW" in slips else torch.optim.AdamW
    optimizer, warmup, losses = kind(model.parameters(), lr), max(1, steps // 10), []
    for step in range(1, steps + 1):
        if "new optimizer" in slips:
            optimizer = kind(model.parameters(), lr)
        rising = 1 if "no warm-up" in slips else step / warmup
        falling = 1 if "no decay" in slips else (steps + 1 - step) / (steps + 1 - warmup)
        for group in optimizer.param_groups:
            group["lr"] = lr * min(rising, falling) / (10 if "peak" in slips else 1)
            if "squared" in slips:
                group["lr"] *= lr
        if step == 1 or "batches" not in slips:
            inputs, targets = next_batch()
        logits = model(inputs).softmax(-1) if "gradient" in slips else model(inputs)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        if "no gradient" not in slips:
            loss.backward()
        if "by value" in slips:
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
        elif "each tensor" in slips:
            for weight in model.parameters():
                nn.utils.clip_grad_norm_(weight, 1.0)
        elif "not clipped" not in slips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if "updates" not in slips:
            optimizer.step()
        if "never cleared" not in slips:
            optimizer.zero_grad()
        losses.append(loss if "graphs" in slips else loss.item())
    return losses[-1:] if "losses" in slips else losses


train = Exercise(
    title="stage 3, the training loop",
    reference=lambda *args: _flawed_train(Slips(), *args),
    cases=lambda: [Case("a small model", {"steps": 40, "lr": 0.02})],
    flawed=_flawed_train,
    mistakes={
        "updates": "Call `optimizer.step()` once in each step, and take exactly `steps` of them.",
        "batches": "Call `next_batch()` once in each step, so that every step has new rows.",
        "not AdamW": "Use `torch.optim.AdamW`. Its settings, apart from the rate, are up to you.",
        "new optimizer": "You make more than one optimizer, and a new one has lost its averages. "
        "Make one, before the loop.",
        "no gradient": "There is no gradient when the optimizer steps. Call `backward` before it, "
        "and clear the gradients after it.",
        "not clipped": "The update uses the gradient unclipped. Clip it to a norm of 1, after "
        "`backward` and before `optimizer.step()`.",
        "by value": "You clip each number of the gradient to 1, which changes its direction. Clip "
        "its norm, with `clip_grad_norm_`.",
        "each tensor": "You clip each weight's gradient alone. Give `clip_grad_norm_` all the "
        "weights at once, so that they are scaled alike.",
        "never cleared": "Each step's gradient still holds the one before, since `backward` adds. "
        "Call `optimizer.zero_grad()` in every step.",
        "gradient": "The update does not use the gradient of the batch's mean cross-entropy, "
        "clipped to a norm of 1. `F.cross_entropy` takes raw logits, and the targets are already "
        "shifted.",
        "peak": "The highest rate that the optimizer uses should be `lr`, at the end of the first "
        "tenth of the steps. Work out each step's rate from `lr` and `steps`.",
        "squared": "Your rate peaks at `lr * lr`. A scheduler such as `LambdaLR` multiplies the "
        "optimizer's rate by what your function returns, so return a factor from 0 to 1.",
        "no warm-up": "The first update already uses most of the rate. Start low, and set "
        "`group['lr']` before the update, for each group in `optimizer.param_groups`.",
        "no decay": "The rate is still high at the last step. Let it fall after the warm-up.",
        "graphs": "Your list holds tensors that are still tied to autograd. Keep `loss.item()`.",
        "losses": "Return a list with one number for each step: its batch's mean cross-entropy, "
        "before the update.",
    },
    errors={
        r"Expected target size": "`cross_entropy` wants the vocabulary on axis 1. Flatten the "
        "logits to `(B·T, V)` and the targets to `(B·T,)`.",
    },
    observe=watching.training,
    gradients=False,
    seconds=60,  # the first optimizer of a process imports much of PyTorch
)


def _flawed_sample(
    slips: Slips, model: nn.Module, ids: list[int], count: int, seq_len: int, temperature: float
) -> list[Any]:
    start, text = len(ids), ids if "modified" in slips else list(ids)
    for _ in range(count - ("count" in slips)):
        context = text if "too long" in slips else text[-1 if "context" in slips else -seq_len :]
        with torch.set_grad_enabled("gradients" in slips):
            logits = model(torch.tensor([context]))[0, 0 if "position" in slips else -1]
        if "no temperature" not in slips:
            logits = logits * temperature if "temperature" in slips else logits / temperature
        token = logits.argmax() if "greedy" in slips else torch.multinomial(logits.softmax(-1), 1)
        text.append(int(token))
    return [text[start:]] if "not ids" in slips else text[0 if "prompt" in slips else start :]


sample = Exercise(
    title="stage 4, the sampler",
    reference=lambda *args: _flawed_sample(Slips(), *args),
    cases=lambda: [Case("a toy model", {"ids": [3, 5, 0], "count": 8, "seq_len": 5})],
    flawed=_flawed_sample,
    mistakes={
        "not ids": "Return one flat list of Python ints. `.item()` makes one from a tensor.",
        "modified": "You change the caller's list `ids`. Work on a copy.",
        "prompt": "Your list starts with the prompt. Return only the new ids.",
        "count": "Return exactly `count` new ids.",
        "too long": "The model is given more than `seq_len` tokens, which it was never trained on. "
        "Give it only the last `seq_len`.",
        "context": "The model is not given the text so far. Add each new token to the prompt, and "
        "give it the last `seq_len` tokens of that.",
        "position": "Your tokens do not follow the logits of the last position, which are the ones "
        "that predict the next token. Take `logits[0, -1]`.",
        "greedy": "You always take the likeliest token. Draw one, with `torch.multinomial`.",
        "no temperature": "The temperature has no effect. Divide the logits by it, before the "
        "softmax.",
        "temperature": "Your tokens are not drawn with the probabilities "
        "`softmax(logits / temperature)`. A temperature below 1 should favour the likeliest more.",
        "gradients": "Autograd records every pass of your sampler, which wastes time and memory. "
        "Run the model inside `with torch.no_grad():`.",
    },
    errors={
        r"probability tensor contains|invalid multinomial": "`torch.multinomial` takes "
        "probabilities. Apply softmax to the last position's logits first.",
        r"The model takes a tensor": "The model takes a batch: a tensor of ids with the shape "
        "`(1, T)`, such as `torch.tensor([ids])`.",
    },
    observe=watching.sampling,
    gradients=False,
    seconds=20,
)


def _flawed_run(
    slips: Slips, model: nn.Module, text: str, prompt: str, settings: SimpleNamespace
) -> Any:
    made = _Tokenizer(text, 256 if "bytes" in slips else settings.vocab_size)
    stream = torch.tensor(made.encode(text))
    shape = settings.batch_size + ("settings" in slips), settings.seq_len
    lr = 0 if "untrained" in slips else settings.lr
    first = batch.reference(stream, *shape)

    def next_batch() -> Any:
        return first if "one batch" in slips else batch.reference(stream, *shape)

    losses = train.reference(model, next_batch, settings.steps, lr)
    ids = made.encode(text[:3] if "continuation" in slips else prompt)
    count = settings.seq_len if "count" in slips else settings.count
    new = sample.reference(model, ids, count, settings.seq_len, settings.temperature)
    if "not a pair" in slips:
        return losses, new
    return losses, ("" if "no prompt" in slips else prompt) + made.decode(new)


run = Exercise(
    title="stage 5, the whole run",
    reference=lambda *args: _flawed_run(Slips(), *args),
    cases=lambda: [Case("a toy model and a text that repeats the alphabet", {"prompt": "klm"})],
    flawed=_flawed_run,
    mistakes={
        "not a pair": "Return `(losses, text)`: a list of numbers, and a str. Decode the ids.",
        "settings": "The model that you were given is not trained for `settings.steps` steps on "
        "batches of `settings.batch_size` rows of `settings.seq_len` tokens.",
        "one batch": "Every step trains on the same batch. Give the loop a function that draws a "
        "new one each time that it is called.",
        "count": "You do not sample `settings.count` tokens. Check the order of the sampler's "
        "arguments: `count` comes before `seq_len`.",
        "bytes": "The model never sees a merged token. Train the tokenizer on `text` with "
        "`settings.vocab_size`, and encode the text with it.",
        "untrained": "The loss hardly falls, on a text that is easy to learn. Get stages 2 and 3 "
        "to pass first, and give the loop `settings.lr`.",
        "no prompt": "Your text should begin with the prompt, and go on with what was sampled.",
        "continuation": "The model has learned the alphabet, yet your text does not go on with it. "
        "Sample after training, from the encoded prompt, at `settings.temperature`.",
    },
    observe=watching.whole_run,
    gradients=False,
    seconds=60,
)
