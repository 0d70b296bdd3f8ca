import torch
from torch.nn import functional as F

from tests.course.marks import right, wrong


@right("probabilities")
def token_by_token(logits, temperature, top_k, top_p):
    order = logits.argsort(descending=True)[: 1 if temperature == 0 else top_k or None]
    result = torch.zeros_like(logits)
    for token, p in zip(order, (logits[order] / (temperature or 1)).softmax(0), strict=True):
        if result.sum() < top_p:
            result[token] = p
    return result / result.sum()


@right("probabilities")
def by_thresholds(logits, temperature, top_k, top_p):
    if not temperature:
        return (logits == logits.max()).float()
    p = F.softmax(logits / temperature, dim=0)
    if 0 < top_k < len(p):
        p = F.normalize(p * (p >= p.topk(top_k).values[-1]), p=1, dim=0)
    if top_p < 1:
        ranked = p.sort(descending=True).values
        p = p * (p >= ranked[(ranked.cumsum(0) < top_p).sum()])
    return p / p.sum()


@wrong("probabilities", "do not divide")
def always_divides(logits, temperature, top_k, top_p):
    return by_thresholds(logits / temperature, 1, top_k, top_p)


@wrong("probabilities", "from before top-k")
def both_on_the_original(logits, temperature, top_k, top_p):
    after_p = token_by_token(logits, temperature, 0, top_p)
    return token_by_token(after_p.log(), 1, top_k, 1)


@wrong("probabilities", "does not add up to 1")
def only_zeroes(logits, temperature, top_k, top_p):
    kept = token_by_token(logits, temperature, top_k, top_p) > 0
    return kept * token_by_token(logits, temperature, 0, 1)


@right("draw")
def by_multinomial(probabilities, generator):
    return probabilities.multinomial(1, generator=generator).item()


@right("draw")
def by_the_running_total(probabilities, generator):
    return int((probabilities.cumsum(0)[:-1] <= torch.rand((), generator=generator)).sum())


@wrong("draw", "`generator=generator`")
def by_the_global_generator(probabilities, generator):
    return probabilities.multinomial(1).item()


@wrong("draw", "plain int")
def as_a_tensor(probabilities, generator):
    return probabilities.multinomial(1, generator=generator)


@wrong("draw", "probabilities already")
def as_if_logits(probabilities, generator):
    return by_the_running_total(probabilities.softmax(0), generator)


@right("cached_model")
class OneAtATime:
    """It has no batch axis and needs no mask."""

    def __init__(self, model):
        self.model, self.seen = model, [[] for _ in model.layers]

    def position(self, past):
        return len(past)

    def head(self, x):
        return self.model.lm_head(self.model.norm(x))

    def step(self, token):
        c, x = self.model.config, self.model.embed_tokens.weight[token]
        speeds = c.rope_theta ** (-torch.arange(0, c.head_dim, 2) / c.head_dim)
        for block, past in zip(self.model.layers, self.seen, strict=True):
            a, h = block.self_attn, block.input_layernorm(x)
            q, k, v = (f(h).view(-1, c.head_dim) for f in (a.q_proj, a.k_proj, a.v_proj))
            turn = torch.exp(1j * self.position(past) * speeds)
            q, k = (torch.complex(*y.chunk(2, -1)) * turn for y in (q, k))
            past.append((k, v))
            shared = torch.arange(c.n_heads) * c.n_kv_heads // c.n_heads
            keys, values = (torch.stack(each)[:, shared] for each in zip(*past, strict=True))
            weights = ((q * keys.conj()).real.sum(-1) / c.head_dim**0.5).softmax(0)
            x = x + a.o_proj((weights[..., None] * values).sum(0).flatten())
            x = x + block.mlp(block.post_attention_layernorm(x))
        return x

    def feed(self, ids):
        return self.head([self.step(token) for token in ids][-1])


@right("cached_model")
class WithACounter(OneAtATime):
    count = -1

    def position(self, past):
        return self.count

    def step(self, token):
        self.count += 1
        return super().step(token)


@wrong("cached_model", "run old tokens")
class Rereads:
    def __init__(self, model):
        self.model, self.ids = model, []

    def feed(self, ids):
        self.ids += ids
        return self.model(torch.tensor([self.ids]))[0, -1]


@wrong("cached_model", "as if they began the text")
class CountsWithinAFeed(WithACounter):
    def feed(self, ids):
        self.count = -1
        return super().feed(ids)


@wrong("cached_model", "only its own tokens")
class Forgets(Rereads):
    def feed(self, ids):
        return self.model(torch.tensor([ids]))[0, -1]


@wrong("cached_model", "`model.norm`")
class NoFinalNorm(OneAtATime):
    def head(self, x):
        return self.model.lm_head(x)


def endless(model, prompt, temperature=1.0, top_k=0, top_p=1.0, seed=0, kind=OneAtATime):
    cached, generator = kind(model), torch.Generator().manual_seed(seed)
    while True:
        p = token_by_token(cached.feed(prompt), temperature, top_k, top_p)
        prompt = [by_the_running_total(p, generator)]
        yield prompt[0]


@right("generate")
def from_a_stream(model, prompt, limit, stop_ids, *args, **settings):
    new, tokens = [], endless(model, prompt, *args, **settings)
    while len(new) < limit and not set(new) & set(stop_ids):
        new.append(next(tokens))
    return new


@right("generate")
def feeding_last(model, prompt, limit, stop_ids, temperature=1.0, top_k=0, top_p=1.0, seed=0):
    generator, cached, new = torch.Generator(), WithACounter(model), []
    generator.manual_seed(seed)
    logits = cached.feed(prompt)
    for _ in range(limit):
        new += [by_multinomial(by_thresholds(logits, temperature, top_k, top_p), generator)]
        if new[-1] in stop_ids:
            break
        logits = cached.feed(new[-1:])
    return new


@wrong("generate", "run old tokens")
def with_no_cache(*args, **settings):
    return from_a_stream(*args, **settings, kind=Rereads)


@wrong("generate", "Pass `top_k` on")
def drops_top_k(model, prompt, limit, stop_ids, temperature=1.0, top_k=0, top_p=1.0, seed=0):
    return from_a_stream(model, prompt, limit, stop_ids, temperature, top_p=top_p, seed=seed)


@wrong("generate", "Two seeds")
def drops_the_seed(*args, seed=0, **settings):
    return from_a_stream(*args, **settings)


@wrong("generate", "leave the stop token out")
def without_the_stop(model, prompt, limit, stop_ids, *args, **settings):
    written = from_a_stream(model, prompt, limit, stop_ids, *args, **settings)
    return [token for token in written if token not in stop_ids]


@wrong("probabilities", "once more")
def rescales_only_once(logits, temperature, top_k, top_p):
    out = torch.zeros_like(logits)
    if temperature == 0:
        out[logits.argmax()] = 1
        return out
    order = logits.argsort(descending=True)[: top_k or None]
    p = (logits[order] / temperature).softmax(0)
    n = len(p) if top_p >= 1 else int((p.cumsum(0) < top_p).sum()) + 1
    out[order[:n]] = p[:n]
    return out


@wrong("probabilities", "sorted order")
def stays_in_rank_order(logits, temperature, top_k, top_p):
    out = torch.zeros_like(logits)
    if temperature == 0:
        out[logits.argmax()] = 1
        return out
    order = logits.argsort(descending=True)[: top_k or None]
    p = (logits[order] / temperature).softmax(0)
    n = len(p) if top_p >= 1 else int((p.cumsum(0) < top_p).sum()) + 1
    out[: len(p[:n])] = p[:n] / p[:n].sum()
    return out


@wrong("cached_model", "share one cache")
class OneListForAll(WithACounter):
    def __init__(self, model):
        self.model, self.seen = model, [[]] * len(model.layers)


@wrong("cached_model", "running total")
class KeepsTheLastLength(WithACounter):
    def feed(self, ids):
        logits = super().feed(ids)
        self.count = len(ids) - 1
        return logits
