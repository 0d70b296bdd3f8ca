"""For some architectures, Qwen2 among them, `AutoTokenizer` splits text by that family's own rules,
whatever the folder says. So a run has to train with those rules, or its model would load with
other ids than it learned.
"""

import tempfile
from typing import Any

from companion.console import note
from companion.errors import CompanionError, first_line
from companion.tokenizer import Tokenizer, save_tokenizer
from companion.tokenizer.sentencepiece import PROBE

TEXTS = [PROBE, "It's 2024.\n\nShe SAID:  'I'LL go.'\r\n(cafe\u0301)  "]


def as_transformers_will_load(tokenizer: Tokenizer, config: Any) -> Tokenizer:
    from transformers import AutoTokenizer
    from transformers.models.auto import tokenization_auto

    forced = getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    if config.model_type not in forced:
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(tokenizer, folder)
        try:
            loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            definition = loaded.backend_tokenizer.to_str()
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise _does_not_fit(config, first_line(error)) from error

    theirs = Tokenizer(definition, tokenizer._settings, tokenizer._more_stop_ids)
    theirs._generation = tokenizer._generation
    if theirs.encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS):
        return tokenizer
    if theirs.decode(theirs.encode(PROBE)) != PROBE or theirs.vocab_size != tokenizer.vocab_size:
        raise _does_not_fit(config, "text would not come back as it was")
    note(f"The tokenizer will split text by {config.model_type}'s rules, as AutoTokenizer does.")
    return theirs


def _does_not_fit(config: Any, why: str) -> CompanionError:
    return CompanionError(
        f"Transformers loads every {config.model_type} model's tokenizer by that family's rules, "
        f"and this one does not fit them ({why}). Use the model's own, or tokenizer_kind=bpe."
    )
