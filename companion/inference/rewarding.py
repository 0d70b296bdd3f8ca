"""Ask a reward model what it thinks of some replies."""

from collections.abc import Sequence

import torch

from companion.model.reward import RewardModel
from companion.tokenizer import Message, Tokenizer
from companion.tokenizer.messages import as_context

AT_ONCE = 16


@torch.no_grad()
def score_replies(
    model: RewardModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[Message]],
    replies: Sequence[str],
) -> list[float]:
    """A conversation that is longer than the model's context loses its beginning."""
    conversations = [
        [*as_context(prompt), {"role": "assistant", "content": reply}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    context = model.config.max_seq_len
    rows = [torch.tensor(ids[-context:]) for ids, _ in tokenizer.encode_chat_batch(conversations)]
    scores = []
    for start in range(0, len(rows), AT_ONCE):
        tokens = torch.nn.utils.rnn.pad_sequence(rows[start : start + AT_ONCE], True, model.pad_id)
        scores += model(tokens.to(model.device)).tolist()
    return scores
