"""Continue a text or answer a conversation: all at once, in a batch, or as a stream."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from companion.errors import CompanionError
from companion.inference.beams import beam_search
from companion.inference.decoder import Decoder
from companion.inference.loading import check_vocabulary
from companion.inference.sampling import NAN_SCORES, Sampling, choose, own_settings, penalized
from companion.model import Llama
from companion.tokenizer import Message, Tokenizer

Prompt = str | Sequence[Message]  # a text to continue, or a conversation to answer
DEFAULT = Sampling()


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
    """The text before the first stop text. What may be the start of one has to wait."""
    waiting, longest = "", max(map(len, stop), default=1)
    for chunk in chunks:
        waiting += chunk
        if found := [waiting.index(text) for text in stop if text in waiting]:
            waiting = waiting[: min(found)]
            break
        if (safe := len(waiting) - longest + 1) > 0:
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
        if token not in tokenizer.stop_ids and (text := utf8.decode(tokenizer.token_bytes(token))):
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
        for i, (row, token) in enumerate(zip(rows, _read(tokens, decoder.logits), strict=True)):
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


def _read(tokens: Tensor, logits: Tensor) -> list[int]:
    """The one wait for the device that a token costs, so news of NaN comes along with it."""
    if tokens.device == logits.device:  # or else `choose` has fetched the scores, and looked
        tokens = tokens.masked_fill(logits.amax(dim=-1).isnan(), -1)
    if -1 in (ids := tokens.tolist()):
        raise CompanionError(NAN_SCORES)
    return ids
