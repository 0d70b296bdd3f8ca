"""Continue a text or answer a conversation: all at once, in a batch, or as a stream."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from companion.console import note
from companion.device import changing_shapes
from companion.errors import CompanionError
from companion.inference.loading import check_vocabulary
from companion.inference.sampling import NAN_SCORES, Sampling, choose, own_settings, penalized
from companion.model import Llama
from companion.model.kv_cache import PreallocatedCache
from companion.model.parts import Split, evaluating
from companion.model.trial import verdict_of
from companion.tokenizer import Message, Tokenizer

Prompt = str | Sequence[Message]  # a text to continue, or a conversation to answer
DEFAULT = Sampling()
MANY_LOGITS = 2**22  # for a prompt that would make more, the head gets only the last token


@dataclass(frozen=True)
class Completion:
    text: str  # the new text only, without the stop token or stop text
    token_ids: list[int]  # the new tokens only, with the stop token if there was one
    finish: str  # why it ended: "stop", "max_new_tokens" or "context"


def generate(
    model: Llama, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling = DEFAULT
) -> Completion:
    """Write until a stop token, `max_new_tokens` or the end of the model's context."""
    return generate_batch(model, tokenizer, [prompt], sampling)[0]


def generate_batch(
    model: Llama, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling = DEFAULT
) -> list[Completion]:
    """The same for several prompts, which may differ in length."""
    encoded = [_fit(model, tokenizer, prompt) for prompt in prompts]
    rows: list[list[int]] = [[] for _ in prompts]
    for row, token in continue_ids(model, tokenizer, encoded, sampling):
        rows[row].append(token)

    completions, stop = [], own_settings(sampling, tokenizer).stop or ()
    for ids in rows:
        stopped = bool(ids) and (ids[-1] in tokenizer.stop_ids or _ends(tokenizer, ids, stop))
        cut = "max_new_tokens" if len(ids) == sampling.max_new_tokens else "context"
        text = "".join(_up_to(stop, as_text(tokenizer, ids)))
        completions.append(Completion(text, ids, "stop" if stopped else cut))
    return completions


def stream(
    model: Llama, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling = DEFAULT
) -> Iterator[str]:
    """Yield the text as it is written. The chunks join to what `generate` returns."""
    tokens = continue_ids(model, tokenizer, [_fit(model, tokenizer, prompt)], sampling)
    stop = own_settings(sampling, tokenizer).stop or ()
    return _up_to(stop, as_text(tokenizer, (token for _, token in tokens)))


def _up_to(stop: Sequence[str], chunks: Iterator[str]) -> Iterator[str]:
    """The text before the first stop text. Characters that might begin one are held back."""
    waiting, longest = "", max(map(len, stop), default=1)
    for chunk in chunks:
        waiting += chunk
        if found := [waiting.index(text) for text in stop if text in waiting]:
            waiting = waiting[: min(found)]
            break
        safe = len(waiting) - longest + 1
        if safe > 0:
            yield waiting[:safe]
            waiting = waiting[safe:]
    if waiting:
        yield waiting


def _ends(tokenizer: Tokenizer, ids: list[int], stop: Sequence[str]) -> bool:
    """Whether the last tokens complete a stop text."""
    longest = max((len(text.encode()) for text in stop), default=0)
    tail = b"".join(map(tokenizer.token_bytes, ids[len(ids) - min(longest, len(ids)) :]))
    return any(text.encode() in tail for text in stop)


def as_text(tokenizer: Tokenizer, ids: Iterable[int]) -> Iterator[str]:
    """A character can span several tokens, so bytes wait here until it is whole."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in ids:
        text = "" if token in tokenizer.stop_ids else utf8.decode(tokenizer.token_bytes(token))
        if text:
            yield text
    # Bytes still waiting now are a character that the length limit cut in two. They are dropped.


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt, add_generation_prompt=True)[0]
    # In training, a new document follows the end of the one before.
    return tokenizer.prefix_ids + tokenizer.encode(prompt) or [tokenizer.eos_id]


def _fit(model: Llama, tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    check_vocabulary(tokenizer, model.config.vocab_size)
    ids = encode_prompt(tokenizer, prompt)
    if len(ids) > model.config.max_seq_len:
        raise CompanionError(
            f"The prompt is {len(ids)} tokens long, and the model's context is "
            f"{model.config.max_seq_len}. Shorten the prompt."
        )
    return ids


def continue_ids(
    model: Llama, tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling
) -> Iterator[tuple[int, int]]:
    """Yield (row, token) as each is chosen."""
    if not prompts or not sampling.max_new_tokens:
        return
    # The last token is never fed back, so it may lie one past the context.
    room = [model.config.max_seq_len + 1 - len(prompt) for prompt in prompts]
    room = [min(tokens, sampling.max_new_tokens) for tokens in room]

    sampling = own_settings(sampling, tokenizer)
    penalty, stop = sampling.repetition_penalty or 1, sampling.stop or ()
    written: list[list[int]] = [[] for _ in prompts]

    if sampling.beams > 1:
        for row, prompt in enumerate(prompts):
            decoder = Decoder(model, [prompt], tokenizer.vocab_size)
            search = (prompt, sampling.beams, room[row], tokenizer.stop_ids, penalty)
            for token in beam_search(decoder, *search):
                yield row, token
                written[row].append(token)
                if _ends(tokenizer, written[row], stop):
                    break
        return

    def pick(logits: Tensor, rows: list[int]) -> Tensor:
        seen = [prompts[row] + written[row] for row in rows]
        return choose(penalized(logits, seen, penalty), sampling, generator)

    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    decoder = Decoder(model, prompts, tokenizer.vocab_size)
    for row, token in write_rows(decoder, pick, room, tokenizer.stop_ids):
        yield row, token
        written[row].append(token)
        if _ends(tokenizer, written[row], stop):
            room[row] = 0  # so `write_rows` drops the row


class Decoder:
    """A batch of growing texts, with the model's `logits` for the next token of each.

    Prompts are padded on the left, so that every row's next token lands in the same column.
    """

    def __init__(self, model: Llama, prompts: list[list[int]], vocab_size: int) -> None:
        self.model, self.device = model, model.device
        self.vocab_size = vocab_size  # the model may have spare rows, which spell nothing
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=self.device)
        self.padding = torch.tensor([[width - len(p)] for p in prompts], device=self.device)
        self.padded = any(len(prompt) < width for prompt in prompts)

        self.cache = PreallocatedCache()
        self.tokens: Tensor | None = None  # every token so far, for a model that has no cache
        verdict = verdict_of(model)
        self.hides_padding = verdict is None or verdict.takes_documents
        if verdict and not (verdict.takes_cache and (self.hides_padding or not self.padded)):
            self.tokens = tokens[:, :0]
        self.logits = self._read(tokens)

    def append(self, tokens: Int[Tensor, " B"]) -> None:
        self.logits = self._read(tokens.to(self.device)[:, None])

    def select(self, rows: Int[Tensor, " rows"]) -> None:
        """Go on with these rows only. A row may be named twice."""
        rows = rows.to(self.device)
        self.cache.select(rows)
        self.padding, self.logits = self.padding[rows], self.logits[rows]
        if self.tokens is not None:
            self.tokens = self.tokens[rows]

    @torch.no_grad()
    def _read(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B V"]:
        with evaluating(self.model), changing_shapes():
            if self.tokens is None:
                logits = self._with_the_cache(tokens)
            else:
                self.tokens = torch.cat([self.tokens, tokens], dim=1)
                logits = self._from_the_start(self.tokens)
        return logits[:, : self.vocab_size].float()

    def _with_the_cache(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B V"]:
        columns = self.cache.length + torch.arange(tokens.shape[1], device=self.device)
        positions = columns - self.padding  # negative in the padding
        # The padding is a document of its own, so no real token sees it.
        documents = (positions >= 0).long() if self.padded else None
        if tokens.shape[1] == 1 or tokens.numel() * self.vocab_size < MANY_LOGITS:
            return self.model(tokens, positions, documents, self.cache)[:, -1]
        split = Split(self.model)
        return split.head(split.trunk(tokens, positions, documents, self.cache)[:, -1])

    def _from_the_start(self, tokens: Int[Tensor, "B T"]) -> Float[Tensor, "B V"]:
        """The slow way. The padding moves to the right, where no real token can see it."""
        B, T = tokens.shape
        columns = torch.arange(T, device=self.device) + self.padding
        documents = (columns >= T).long() if self.padded and self.hides_padding else None
        logits = self.model(tokens.gather(1, columns % T), None, documents)
        return logits[torch.arange(B, device=self.device), T - 1 - self.padding[:, 0]]


def write_rows(
    decoder: Decoder,
    pick: Callable[[Tensor, list[int]], Tensor],
    room: list[int],
    stop_ids: list[int],
) -> Iterator[tuple[int, int]]:
    """`pick` gets the logits of the rows that are still being written, and their numbers."""
    rows = list(range(len(room)))
    for length in range(1, max(room) + 1):
        tokens = pick(decoder.logits, rows)
        going = []
        for i, (row, token) in enumerate(zip(rows, _to_ids(tokens, decoder.logits), strict=True)):
            yield row, token
            if token not in stop_ids and length < room[row]:
                going.append(i)
        if not going:
            return
        if len(going) < len(rows):
            rows = [rows[i] for i in going]
            decoder.select(torch.tensor(going))
            tokens = tokens[going]
        decoder.append(tokens)


def _to_ids(tokens: Tensor, logits: Tensor) -> list[int]:
    """Fetch the tokens from the device. NaN is reported as -1, so that we wait only once."""
    if tokens.device == logits.device:  # otherwise `choose` has already checked on the CPU
        tokens = tokens.masked_fill(logits.amax(dim=-1).isnan(), -1)
    ids = tokens.tolist()
    if -1 in ids:
        raise CompanionError(NAN_SCORES)
    return ids


def beam_search(
    decoder: Decoder, prompt: list[int], beams: int, limit: int, stop_ids: list[int], penalty: float
) -> list[int]:
    """Follow several continuations at once. Return the one that is likeliest per token."""
    alive: list[list[int]] = [[]]
    scores = torch.zeros(1)  # each live beam's log-probability
    finished: list[tuple[float, list[int]]] = []

    for length in range(1, limit + 1):
        seen = [prompt + beam for beam in alive]
        totals = scores[:, None] + penalized(
            decoder.logits.log_softmax(dim=-1).cpu(), seen, penalty
        )
        if totals.isnan().any():
            raise CompanionError(NAN_SCORES)
        # Enough candidates to fill the beams even if every one of them offers every stop token.
        best = totals.flatten().topk(min(beams * (1 + len(stop_ids)), totals.numel()))
        rows: list[int] = []
        tokens: list[int] = []
        for rank, index in enumerate(best.indices.tolist()):
            row, token = divmod(index, totals.shape[1])
            if token in stop_ids or length == limit:
                if rank < beams:
                    finished.append((totals[row, token].item() / length, [*alive[row], token]))
            elif len(rows) < beams:
                rows.append(row)
                tokens.append(token)

        finished = sorted(finished, reverse=True)[:beams]
        scores = totals[rows, tokens]
        if not rows or (len(finished) == beams and finished[-1][0] >= scores[0] / length):
            break
        alive = [[*alive[row], token] for row, token in zip(rows, tokens, strict=True)]
        decoder.select(torch.tensor(rows))
        decoder.append(torch.tensor(tokens))
    return finished[0][1] if finished else []


class Chat:
    def __init__(
        self, model: Llama, tokenizer: Tokenizer, sampling: Sampling, system: str | None = None
    ) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, sampling
        self.system: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []

    def reply(self, text: str) -> Iterator[str]:
        """Stream the answer. If that fails or is interrupted, the history stays as it was."""
        turns = [*self.turns, {"role": "user", "content": text}]
        context = self.model.config.max_seq_len
        room = context - min(self.sampling.max_new_tokens, context // 4)  # leave some to answer in
        while len(turns) > 1 and len(encode_prompt(self.tokenizer, self.system + turns)) > room:
            turns = turns[2:]
        chunks = stream(self.model, self.tokenizer, self.system + turns, self.sampling)
        if forgotten := len(self.turns) + 1 - len(turns):
            note(f"(The context is full, so the oldest {forgotten} turns are forgotten.)")

        answer = ""
        for chunk in chunks:
            answer += chunk
            yield chunk
        self.turns = [*turns, {"role": "assistant", "content": answer}]
