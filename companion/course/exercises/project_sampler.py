"""The project of Part 6: a sampler with a KV cache, checked in four stages."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, Slips
from companion.course.exercises._decoding_cache import CACHE_MISTAKES, flawed_cached
from companion.course.exercises._decoding_choosing import TOP_P_MISTAKES, flawed_top_p
from companion.course.mine.my_llama import Model, apply_rope, rope_angles
from companion.course.trials import repeatable
from companion.inference.sampling import keep_top_k, keep_top_p
from companion.model.config import LlamaConfig

# The distribution


def next_probabilities(
    logits: Float[Tensor, " V"], temperature: float, top_k: int, top_p: float
) -> Float[Tensor, " V"]:
    if temperature == 0:
        return F.one_hot(logits.argmax(), len(logits)).to(logits.dtype)
    logits = logits / temperature
    logits = keep_top_k(logits, top_k) if top_k else logits
    return (keep_top_p(logits, top_p) if top_p < 1 else logits).softmax(dim=-1)


def _settings() -> Iterator[Case]:
    logits = torch.tensor([0.31, 0.06, 0.14, 0.02, 0.22, 0.10, 0.11, 0.04]).log() + 3

    def case(about: str, *values: float, diagnosis: str = "", scale: float = 1) -> Case:
        settings = dict(zip(("temperature", "top_k", "top_p"), values, strict=True))
        return Case(about, {"logits": scale * logits, **settings}, Axes(V=8), diagnosis=diagnosis)

    yield case("a temperature alone", 0.5, 0, 1.0)
    yield case("top-k alone", 1.0, 3, 1.0)
    yield case("top-p alone", 1.0, 0, 0.7)
    yield case("a temperature and top-p", 2.0, 0, 0.7)
    yield case("all three", 0.8, 4, 0.7)
    yield case("a likeliest token that is above top-p by itself", 1.0, 0, 0.2)
    greedy = "At temperature 0, do not divide. Give the likeliest token 1, and the others 0."
    yield case("temperature 0", 0, 0, 1.0, diagnosis=greedy)
    too_many = "A `top_k` above V keeps every token. `topk` refuses it, so use `min(top_k, V)`."
    yield case("a top-k above the size of the vocabulary", 1.0, 50, 1.0, diagnosis=too_many)
    overflow = "Your code fails on large logits, where `exp` overflows. Use `softmax`."
    yield case("large logits", 0.5, 0, 1.0, diagnosis=overflow, scale=100)


def _flawed_probabilities(
    slips: Slips, logits: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    if temperature == 0:
        return next_probabilities(logits, 0, 0, 1)
    logits = logits.sort(descending=True).values if "in rank order" in slips else logits

    def heat(x: Tensor) -> Tensor:
        return x * temperature if "multiplied" in slips else x / temperature

    def cut_k(x: Tensor) -> Tensor:
        if "no top-k" in slips or not top_k:
            return x
        kept = keep_top_k(x, top_k - ("k short" in slips))
        return kept.nan_to_num(neginf=0) if "k zero fill" in slips else kept

    def cut_p(x: Tensor) -> Tensor:
        return x if "no top-p" in slips or top_p == 1 else flawed_top_p(slips, x[None], top_p)[0]

    scaled = logits if slips & {"no temperature", "temperature last"} else heat(logits)
    kept = cut_k(cut_p(scaled)) if "p first" in slips else cut_p(cut_k(scaled))
    kept = heat(kept) if "temperature last" in slips else kept
    if "not renormalised" in slips:
        return scaled.softmax(-1) * kept.isfinite()
    if "p not renormalised" in slips:
        return cut_k(scaled).softmax(-1) * kept.isfinite()
    return kept if "logits" in slips else kept.softmax(-1)


probabilities = Exercise(
    title="stage 1, the distribution",
    reference=next_probabilities,
    cases=_settings,
    flawed=_flawed_probabilities,
    mistakes={
        "multiplied": "You multiply the logits by the temperature. Divide by it.",
        "no temperature": "The temperature has no effect. Divide the logits by it, before the "
        "softmax.",
        "temperature last": "You apply the temperature after top-p. It comes first, since it "
        "changes how many tokens top-p needs.",
        "p first": "Your top-p sees the probabilities from before top-k. Apply top-k first, and "
        "take the softmax of what is left.",
        "not renormalised": "What you keep does not add up to 1. Divide by its sum, or rule tokens "
        "out with −inf before the softmax.",
        "p not renormalised": "What top-p keeps does not add up to 1. Divide by its sum once more.",
        "in rank order": "You return the probabilities in sorted order. Use the indices from "
        "`sort` to put each back at its token's id.",
        "logits": "You return logits. Return their softmax.",
        "no top-k": "`top_k` has no effect. Keep only that many tokens, unless it is 0.",
        "no top-p": "`top_p` has no effect. Keep the fewest tokens that reach it.",
        "k short": "Your top-k keeps one token too few. The k-th likeliest stays.",
        "k zero fill": "Your top-k sets the other logits to 0, which still has a chance. Use −inf.",
    }
    | {
        slip: TOP_P_MISTAKES[slip]
        for slip in ("one short", "one short but first", "mask sorted", "ascending", "unsorted")
    },
    errors={
        r"index -1 is out of bounds.*size 0|non-zero size": "A `top_k` of 0 means that top-k is "
        "off. Skip it in that case.",
    },
    gradients=False,
)

# Drawing a token

DRAWS = 3000


def draw_token(probabilities: Float[Tensor, " V"], generator: torch.Generator) -> int:
    return int(torch.multinomial(probabilities, 1, generator=generator))


def _distributions() -> Iterator[Case]:
    for values in ([0.7, 0.0, 0.2, 0.1], [0.0, 0.3, 0.1, 0.0, 0.6], [1.0, 0.0, 0.0]):
        about = f"each token's share of {DRAWS:,} draws"
        yield Case(about, {"probabilities": torch.tensor(values)}, tolerance=0.08)


def _draws(answer: Any, probabilities: Tensor, count: int, seed: int = 0) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    tokens = [answer(probabilities, generator) for _ in range(count)]
    if not all(isinstance(token, int) and 0 <= token < len(probabilities) for token in tokens):
        raise TypeError("`draw` did not return a token's id.")
    return tokens


def _shares(answer: Any, probabilities: Tensor) -> Tensor:
    tokens = torch.tensor(_draws(answer, probabilities, DRAWS))
    return tokens.bincount(minlength=len(probabilities)) / DRAWS


def _uses_the_generator(answer: Any, case: Case) -> str | None:
    first, again = (_draws(answer, case.args["probabilities"], 50) for _ in range(2))
    if first != again:
        return "The same seed gives other tokens. Draw with `generator=generator`."
    if (case.args["probabilities"][_draws(answer, case.args["probabilities"], 500)] == 0).any():
        return "You sometimes draw a token whose probability is 0."
    return None


def _flawed_draw(slips: Slips, probabilities: Tensor, generator: torch.Generator) -> int:
    if "constant" in slips:
        return int(probabilities.argmax())
    weights = probabilities.softmax(-1) if "softmax" in slips else probabilities
    weights = (weights > 0).float() if "evenly" in slips else weights
    weights = weights.sort(descending=True).values if "rank" in slips else weights
    return draw_token(weights, generator)


draw = Exercise(
    title="stage 2, drawing a token",
    reference=draw_token,
    cases=_distributions,
    flawed=_flawed_draw,
    mistakes={
        "constant": "You return the likeliest token every time. Draw at random, and do not seed "
        "the generator again.",
        "softmax": "You take a softmax of what are probabilities already, so even a token with "
        "probability 0 is drawn.",
        "evenly": "You draw evenly among the tokens that are left. Weigh each by its probability.",
        "rank": "You return a place in the sorted order. Return the token's own id.",
    },
    errors={"`draw` did not return": "Return the token's id as a plain int, with `.item()`."},
    observe=_shares,
    properties=[_uses_the_generator],
    gradients=False,
)

# The model with a cache

SIZES = Axes(V=13, D=24, H=6, G=2, d=4, F=10)
ONE_CACHE = (
    "All your layers share one cache. Each needs its own keys and values, and `[[]] * n` is one "
    "list, n times over."
)


@cache
def _original() -> Model:
    config = LlamaConfig(13, 24, 3, 6, 2, hidden_dim=10, rope_theta=50.0, tie_embeddings=False)
    with repeatable():
        model = Model(config).requires_grad_(False)
        for weight in model.parameters():  # a gain of 1, or tiny weights, would hide mistakes
            noise = torch.randn_like(weight)
            weight.copy_(noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 1 + noise / 2)
    return model


def _model() -> Model:
    return copy.deepcopy(_original())


def _tokens_run(work: Callable[[Model], Any]) -> int:
    """How many tokens go through the first MLP."""
    model, counts = _model(), []
    mlp = model.get_submodule("layers.0.mlp")
    mlp.register_forward_hook(lambda _, x, y: counts.append(y.shape[:-1].numel()))
    work(model)
    return sum(counts)


class CachedModel:
    slips = Slips()

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.calls = self.fed = self.last_fed = 0

    def _rope(self, x: Tensor, positions: Tensor) -> Tensor:
        if "counts calls" in self.slips:
            positions = self.calls + torch.arange(len(positions))
        if "last count" in self.slips:
            positions = self.last_fed + torch.arange(len(positions))
        if "counted early" in self.slips:
            positions = self.fed + len(positions) + torch.arange(len(positions))
        if self.slips & {"one cache", "one cache by token"}:
            positions = self.fed + torch.arange(len(positions))
        theta = 10_000.0 if "default theta" in self.slips else self.model.config.rope_theta
        angles = rope_angles(positions, x.shape[-1], theta)
        return apply_rope(x, angles.cos(), angles.sin())

    @torch.no_grad()
    def feed(self, ids: list[int]) -> Float[Tensor, " V"]:
        model, slips = self.model, self.slips
        if "one cache by token" in slips and len(ids) > 1:
            return [self.feed([token]) for token in ids][-1]
        x = model.embed_tokens(torch.tensor([ids]))
        for number, block in enumerate(model.layers):
            layer = block.self_attn
            normed = x if "no first norm" in slips else block.input_layernorm(x)
            q, k, v = (
                proj(normed).view(1, len(ids), -1, model.config.head_dim).transpose(1, 2)
                for proj in (layer.q_proj, layer.k_proj, layer.v_proj)
            )
            slot = 0 if slips & {"one cache", "one cache by token"} else number
            old_k, old_v = self.cache.get(slot, (k[:, :, :0], v[:, :, :0]))
            heads, keys, values = flawed_cached(slips, q, k, v, old_k, old_v, self._rope)
            if "forgets" not in slips:
                self.cache[slot] = keys, values
            x = x + layer.o_proj(
                (heads if "joined" in slips else heads.transpose(1, 2)).reshape_as(x)
            )
            x = x + block.mlp(x if "no second norm" in slips else block.post_attention_layernorm(x))
        self.calls += 1
        self.fed += len(ids)
        self.last_fed = len(ids)
        logits = model.lm_head(x if "no final norm" in slips else model.norm(x))[0]
        return logits if "all positions" in slips else logits[0 if "first row" in slips else -1]


def _flawed_model(slips: Slips, model: Model) -> CachedModel:
    cached = CachedModel(model)
    cached.slips = slips
    return cached


def _feeds() -> Iterator[Case]:
    for about, feeds in {
        "a prompt, and then one token at a time": [[3, 0, 5], [7], [0], [2]],
        "several tokens after a prompt": [[4, 9, 1, 1], [6, 0, 8], [5, 2]],
        "a prompt of one token": [[0], [11]],
    }.items():
        yield Case(f"{about}, with the logits after each `feed`", {"feeds": feeds}, SIZES)


def _logits(answer: Any, feeds: list[list[int]], model: Model | None = None) -> list[Any]:
    cached = answer(model or _model())
    return [cached.feed(list(ids)) for ids in feeds]


def _runs_each_token_once(answer: Any, case: Case) -> str | None:
    feeds = case.args["feeds"]
    if _tokens_run(partial(_logits, answer, feeds)) > sum(map(len, feeds)):
        return (
            "Your logits are right, but you run old tokens through the model again. Keep each "
            "layer's keys and values, and run only the new ids."
        )
    return None


cached_model = Exercise(
    title="stage 3, the model with a cache",
    reference=CachedModel,
    cases=_feeds,
    flawed=_flawed_model,
    mistakes={
        "from zero": "You rotate the new tokens as if they began the text. Their positions start "
        "at the number of tokens fed so far.",
        "forgets": "Each `feed` sees only its own tokens. Store every layer's keys and values on "
        "`self`, and join the new ones to them.",
        "counts calls": "Your position goes up by 1 for each `feed`. Add the number of tokens.",
        "last count": "Your positions start at the length of the last `feed` alone. Keep a running "
        "total, with `+=`.",
        "counted early": "You count the new tokens before you work out their positions. Those "
        "start at the number fed before this call.",
        "stored unturned": "You store the new keys before RoPE, and never rotate them later. Store "
        "them rotated.",
        "only new stored": "You store only the newest keys and values. Store the old and the new, "
        "joined.",
        "no final norm": "You never apply `model.norm`. It goes between the last block and the "
        "head.",
        "no first norm": "Attention reads `x` itself. Apply `input_layernorm` first.",
        "no second norm": "The MLP reads `x` itself. Apply `post_attention_layernorm` first.",
        "one cache": ONE_CACHE,
        "one cache by token": ONE_CACHE,
        "default theta": "You use a theta of 10,000. Use `model.config.rope_theta`.",
        "all positions": "You return logits for every new token. Return the last row alone.",
        "first row": "You return the first new token's logits. Return the last one's.",
        "joined": "You join the heads without moving T back before H. Transpose, and then reshape.",
    }
    | {
        slip: CACHE_MISTAKES[slip]
        for slip in (
            *("corner mask", "no mask", "turned again", "tiled", "unscaled", "new first"),
            *("keys unturned", "queries unturned", "values turned", "same position"),
            *("new values first", "queries from zero", "keys from zero"),
        )
    },
    errors={r"has no attribute 'feed'": "Your class needs a method called `feed`."},
    observe=_logits,
    properties=[_runs_each_token_once],
    gradients=False,
)

# The loop


def _flawed_generate(
    slips: Slips,
    model: Model,
    prompt: list[int],
    limit: int,
    stop_ids: list[int],
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[int]:
    cached, generator = CachedModel(model), torch.Generator().manual_seed(seed)
    limit += ("one too many" in slips) - len(prompt) * ("limit counts prompt" in slips)
    temperature = 1.0 if "no temperature" in slips else temperature
    new: list[int] = []
    for _ in range(limit):
        cached = CachedModel(model) if "fresh cache" in slips else cached
        logits = cached.feed(prompt + new if "fed again" in slips else new[-1:] or prompt)
        token = draw_token(next_probabilities(logits, temperature, top_k, top_p), generator)
        stops = token in (stop_ids[:1] if "first stop only" in slips else stop_ids)
        if not (stops and "stop dropped" in slips):
            new.append(token)
        if stops and "never stops" not in slips:
            break
    return prompt + new if "with prompt" in slips else new


def write_tokens(model: Model, *args: Any, **settings: Any) -> list[int]:
    return _flawed_generate(Slips(), model, *args, **settings)


@cache
def _example() -> tuple[tuple[int, ...], list[int]]:
    """A prompt, and its greedy text, which starts with four different tokens and then token 0."""
    for prompt in product(range(1, SIZES["V"]), repeat=3):
        text = write_tokens(_original(), list(prompt), 5, [], temperature=0)
        if text[4] == 0 and len(set(text)) == 5:
            return prompt, text
    raise RuntimeError("No prompt leads to token 0.")


def _requests() -> Iterator[Case]:
    prompt, text = _example()

    def case(about: str, limit: int, stops: list[int], trap: str = "", **settings: float) -> Case:
        args = {"prompt": list(prompt), "limit": limit, "stop_ids": stops}
        greedy = {"temperature": 0, "top_k": 0, "top_p": 1.0}
        return Case(about, args | greedy | settings, diagnosis=trap)

    yield case("a greedy text that reaches its limit", 4, [])
    yield case("a text that stops", 7, [text[2], 0])
    yield case("the second stop token", 7, [text[3], text[1]])
    zero = "Your code fails on the id 0, which is a token like any other. Python takes 0 for false."
    yield case("a text that holds token 0", 7, [], zero)
    yield case("a stop token whose id is 0", 7, [0], zero)
    yield case("a limit of 0", 0, [], "With a limit of 0, return an empty list.")
    for name, value in {"top_k": 1, "top_p": 0.01}.items():
        trap = f"With `{name}={value}` only the likeliest token can be drawn. Pass `{name}` on."
        yield case(f"a {name} that leaves one token", 6, [], trap, temperature=3.0, **{name: value})


def _written(answer: Any, *args: Any) -> Any:
    return answer(_model(), *args)


def _samples_with_a_cache(answer: Any, case: Case) -> str | None:
    if case.args["stop_ids"]:  # once is enough
        return None

    def write(model: Model, seed: int = 1) -> list[int]:  # every token is about equally likely
        return answer(model, [3, 5], 10, [], temperature=1e4, seed=seed)

    first, again, other = (write(_model(), seed) for seed in (1, 1, 2))
    if first != again:
        return "The same seed gives another text. Make a generator from `seed`, and draw with it."
    if first == other:
        return "Two seeds give the same text. Draw each token, with a generator made from `seed`."
    if len(set(first)) == 1:
        return "Every step draws the same random number. Seed the generator once, before the loop."
    if _tokens_run(write) > 2 + 10:
        return (
            "Your text is right, but you run old tokens through the model again. Make one "
            "`CachedModel`, and feed it the prompt and then only each new token."
        )
    return None


generate = Exercise(
    title="stage 4, the sampler",
    reference=write_tokens,
    cases=_requests,
    flawed=_flawed_generate,
    mistakes={
        "with prompt": "You return the prompt as well. Return only the new ids.",
        "fed again": "You feed the whole text at every step, so the cache holds it several times. "
        "After the prompt, feed only the newest token.",
        "fresh cache": "You start an empty cache at every step. Make one, before the loop.",
        "stop dropped": "You leave the stop token out. Add it first, and then stop.",
        "never stops": "You write on past a stop token. Leave the loop when `token in stop_ids`.",
        "first stop only": "You stop only for `stop_ids[0]`. Any token in the list ends the text.",
        "one too many": "You write `limit + 1` tokens.",
        "limit counts prompt": "Your `limit` counts the prompt too. It counts only new tokens.",
        "no temperature": "You always sample at temperature 1. Pass `temperature` on.",
    },
    observe=_written,
    properties=[_samples_with_a_cache],
    gradients=False,
)
