"""Watch each stage of the training project at work, and report the first requirement it breaks."""

from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

from companion.course.comparing import same
from companion.course.exercises._loop_observed import Observed

Answer = Callable[..., Any]

RIGHT = Observed("as the specification says", "right")
TEXT = "the cat sat on the mat and the rat ate the hat " * 12 + (
    "Quick zebras jump,\n  vexing 12 bold wizards. Fog hides every sly owl!"
)
LOPSIDED = "xy " * 60 + "qra qrb qrc qrd qre qrf qrg qrh"  # xy is frequent, and qr in more words
UNSEEN = ("Zoë_米\0🦙", "a", "")


def _are_ids(ids: Any) -> bool:
    return isinstance(ids, list | tuple) and all(type(token) is int for token in ids)


def tokenizer(answer: Answer, vocab_size: int) -> Observed:
    made = answer(TEXT, vocab_size)
    ids = made.encode(TEXT)
    if not _are_ids(ids):
        return Observed("not a list of ints", "not ids")
    if max(ids, default=0) >= vocab_size:
        return Observed(f"a list that holds the id {max(ids)}", "too many")
    if (back := made.decode(ids)) != TEXT:
        if isinstance(back, str) and "".join(back.split()) == "".join(TEXT.split()):
            return Observed("a text with other spacing", "spaces")
        return Observed(f"a {type(back).__name__} that is not the text", "round trip")
    for text in UNSEEN:
        new = made.encode(text)
        if max(new, default=0) >= vocab_size or made.decode(new) != text:
            return Observed(f"a tokenizer that cannot encode and decode {text!r}", "unseen")
    for token in range(vocab_size):
        try:
            made.decode([token])
        except LookupError:
            return Observed(f"a tokenizer that cannot decode [{token}]", "gaps")
    saved = len(LOPSIDED) - len(answer(LOPSIDED, 257).encode(LOPSIDED))
    if saved == LOPSIDED.count("qr"):
        return Observed(f"a first merge that saves {saved} tokens, and could save 60", "words once")
    if len(ids) > 0.7 * len(TEXT):  # however it splits words, BPE gets below 0.6
        fault = "no merges" if len(ids) == len(TEXT) else "weak"
        return Observed(f"{len(ids)} tokens for {len(TEXT)} bytes", fault)
    return RIGHT


def batch(answer: Answer, batch_size: int, seq_len: int) -> Observed:
    stream = 3 * torch.arange(5 * seq_len + 1)
    made = [answer(stream.clone(), batch_size, seq_len) for _ in range(150)]
    for pair in made:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not is_pair or not all(isinstance(x, Tensor) and x.dtype == torch.long for x in pair):
            return Observed("not two tensors of 64-bit integers", "not tensors")
        if any(side.shape != (batch_size, seq_len) for side in pair):
            return Observed(" and ".join(str(tuple(side.shape)) for side in pair), "shape")
    inputs, targets = (torch.stack(side) for side in zip(*made, strict=True))
    row = f"the inputs {inputs[0, 0].tolist()}"
    if (inputs.diff() != 3).any():
        return Observed(f"{row}, from the stream 0, 3, 6, ...", "scattered")
    if (targets != inputs + 3).any():
        fault = "swapped" if (targets == inputs - 3).all() else "not shifted"
        return Observed(f"{row} with the targets {targets[0, 0].tolist()}", fault)
    if (inputs == inputs[:1]).all():
        return Observed("one batch, over and over", "same batch")
    if (inputs == inputs[:, :1]).all():
        return Observed("one row, repeated", "same rows")
    if unused := set(stream[1:].tolist()) - set(targets.flatten().tolist()):
        return Observed(f"batches that never ask for stream[{min(unused) // 3}]", "unused")
    return RIGHT


@dataclass
class _Update:
    """How things stood when the answer called `optimizer.step()`."""

    optimizer: torch.optim.Optimizer
    rates: list[float]
    gradient: Tensor
    true_gradient: Tensor  # of the newest batch that is due, unclipped
    true_loss: float


def _clipped(gradient: Tensor) -> Tensor:
    return gradient / gradient.norm().clamp(min=1)


def training(answer: Answer, steps: int, lr: float) -> Observed:
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    weights, batches = list(model.parameters()), torch.randint(7, (steps, 2, 3, 5))
    for weight in weights:  # so that there is something to clip
        weight.data *= 4
    drawn, updates = 0, list[_Update]()

    def next_batch() -> tuple[Tensor, ...]:
        nonlocal drawn
        drawn += 1
        return batches[(drawn - 1) % steps].clone().unbind()

    def on_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        inputs, targets = batches[len(updates) % steps]
        with torch.enable_grad():
            loss = F.cross_entropy(model(inputs).mT, targets)
            true = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights)])
        held = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        gradient = torch.cat([grad.flatten() for grad in held])
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        updates.append(_Update(optimizer, rates, gradient, true, loss.item()))

    with register_optimizer_step_pre_hook(on_step):
        losses = answer(model, next_batch, steps, lr)

    if len(updates) != steps:
        return Observed(f"{len(updates)} updates", "updates")
    if drawn != steps:
        return Observed(f"{steps} updates on {drawn} batches", "batches")
    if not isinstance(updates[0].optimizer, torch.optim.AdamW):
        return Observed(f"a run with {type(updates[0].optimizer).__name__}", "not AdamW")
    if any(update.optimizer is not updates[0].optimizer for update in updates):
        return Observed("a run with several optimizers", "new optimizer")
    fault = _wrong_gradient(updates, [weight.numel() for weight in weights])
    return fault or _wrong_rate(updates, lr) or _wrong_losses(updates, losses)


def _wrong_gradient(updates: list[_Update], sizes: list[int]) -> Observed | None:
    before = torch.zeros_like(updates[0].gradient)
    for step, update in enumerate(updates, start=1):
        true = update.true_gradient
        if not same(update.gradient, _clipped(true), 1e-3):
            known = {
                "no gradient": torch.zeros_like(true),
                "not clipped": true,
                "never cleared": _clipped(before + true),
                "by value": true.clamp(-1, 1),
                "each tensor": torch.cat([_clipped(part) for part in true.split(sizes)]),
            }
            fault = next((k for k in known if same(update.gradient, known[k], 1e-3)), "gradient")
            words = f"a wrong gradient, of norm {update.gradient.norm():.3f}, at step {step}"
            return Observed(words, fault)
        before = update.gradient
    return None


def _wrong_rate(updates: list[_Update], lr: float) -> Observed | None:
    for rates in zip(*(update.rates for update in updates), strict=True):  # each group's
        words = f"a rate that starts at {rates[0]:.2g}, peaks at {max(rates):.2g} and ends at "
        faults = {
            "squared": 0.85 * lr**2 < max(rates) < 1.01 * lr**2,
            "peak": not 0.85 * lr < max(rates) < 1.01 * lr,
            "no warm-up": rates[0] > 0.75 * lr,
            "no decay": rates[-1] > 0.5 * lr,
        }
        if fault := next((name for name in faults if faults[name]), None):
            return Observed(f"{words}{rates[-1]:.2g}", fault)
    return None


def _wrong_losses(updates: list[_Update], losses: Any) -> Observed:
    if not same(losses, [update.true_loss for update in updates], 1e-3):
        return Observed(f"not a list of the {len(updates)} losses", "losses")
    if any(getattr(loss, "requires_grad", False) for loss in losses):
        return Observed("a list of tensors", "graphs")
    return RIGHT


class _Bigram(nn.Module):
    """A table of logits for each token. It remembers what it was given."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Parameter(table)
        self.given: list[list[list[int]]] = []
        self.given_with_autograd: list[list[list[int]]] = []

    def forward(self, tokens: Tensor) -> Tensor:
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
            raise ValueError("The model takes a tensor of ids with the shape (B, T).")
        self.given.append(tokens.tolist())
        if torch.is_grad_enabled():
            self.given_with_autograd.append(self.given[-1])
        return self.table[tokens]


def sampling(answer: Answer, ids: list[int], count: int, seq_len: int) -> Observed:
    counting, prompt = _Bigram(30 * torch.eye(7).roll(1, dims=1) - 5), list(ids)
    new = answer(counting, prompt, count, seq_len, 0.5)
    if not _are_ids(new):
        return Observed("not a list of ints", "not ids")
    new = list(new)
    if prompt != ids:
        return Observed("a prompt that has changed", "modified")
    if len(new) != count:
        return Observed(str(new), "prompt" if new[: len(ids)] == ids else "count")
    if (longest := max((len(rows[0]) for rows in counting.given), default=0)) > seq_len:
        return Observed(f"made from a context of {longest} tokens", "too long")
    if counting.given != [[(ids + new[:n])[-seq_len:]] for n in range(count)]:
        return Observed(f"{new}, made from other contexts", "context")
    if new != [(ids[-1] + n + 1) % 7 for n in range(count)]:
        return Observed(f"{new}, from a model that counts 0 to 6", "position")

    # At a temperature of 0.5, the probabilities 0.6, 0.3 and 0.1 become 0.78, 0.20 and 0.02.
    drawn = answer(_Bigram(torch.tensor([[0.6, 0.3, 0.1]] * 3).log()), [0], 800, seq_len, 0.5)
    share = drawn.count(0) / 800
    if abs(share - 0.783) > 0.07:
        ignored = "no temperature" if abs(share - 0.6) < 0.065 else "temperature"
        words = f"a token drawn {share:.0%} of the time, whose probability is 78%"
        return Observed(words, "greedy" if share == 1 else ignored)
    return Observed("made with autograd on", "gradients") if counting.given_with_autograd else RIGHT


def whole_run(answer: Answer, prompt: str) -> Observed:
    """The two merges go to XYZ however ties are broken, so each letter stays one token."""
    sizes = {"vocab_size": 258, "seq_len": 16, "batch_size": 4, "steps": 30, "count": 6}
    settings = SimpleNamespace(**sizes, lr=0.5, temperature=0.1)
    model = _Bigram(torch.zeros(258, 258))
    result = answer(model, f"{ascii_lowercase} XYZXYZXYZ " * 20, prompt, settings)
    match result:
        case [[*losses], str(text)] if losses:
            batches = model.given_with_autograd[: sizes["steps"]]
        case _:
            return Observed("not a list of losses and a str", "not a pair")
    shapes = [(len(rows), len(rows[0])) for rows in batches]
    if shapes != [(sizes["batch_size"], sizes["seq_len"])] * sizes["steps"]:
        return Observed("a run on other batches", "settings")
    if all(rows == batches[0] for rows in batches):
        return Observed("a run on one batch", "one batch")
    if all(token < 256 for rows in batches for row in rows for token in row):
        return Observed("a run on single bytes", "bytes")
    if not losses[-1] < losses[0] / 2:
        return Observed(f"a loss that goes from {losses[0]:.2f} to {losses[-1]:.2f}", "untrained")
    if not text.startswith(prompt):
        return Observed(repr(text), "no prompt")
    if (sampled := sum(len(rows) == 1 for rows in model.given)) != sizes["count"]:
        return Observed(f"{sampled} sampled tokens, in place of {sizes['count']}", "count")
    return (
        RIGHT if text[:6] in ascii_lowercase and text[5:] else Observed(repr(text), "continuation")
    )
