"""A very small Llama, for the exercises that are handed a whole model."""

import torch

from companion.model import Llama, LlamaConfig

CONFIG = LlamaConfig(vocab_size=11, dim=8, n_layers=2, n_heads=2, n_kv_heads=1, hidden_dim=12)
LARGE_LOGITS = (
    "With large logits a probability rounds to 0, or `exp` overflows, before you take the "
    "logarithm. Use `log_softmax` or `F.cross_entropy`, never `softmax(...).log()`."
)


@torch.no_grad()
def small_llama(seed: int = 0, boldness: float = 1.0) -> Llama:
    """Its weights are large, so that every token matters. `boldness` multiplies its logits."""
    model, generator = Llama(CONFIG).eval(), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(std=0.4, generator=generator)
    model.lm_head.weight.mul_(boldness)
    return model
