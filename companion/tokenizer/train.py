"""Learn a vocabulary from text. Every kind can spell any byte, so none has an unknown token."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from companion.errors import CompanionError, did_you_mean
from companion.tokenizer import sentencepiece
from companion.tokenizer.chat import CONTROL_TOKENS, END_OF_TEXT, OUR_TEMPLATE
from companion.tokenizer.tokenizer import Tokenizer

KINDS = ("bpe", "sentencepiece", "char")
SMALLEST_VOCABULARY = len(CONTROL_TOKENS) + 256
LARGEST_VOCABULARY = 1_000_000
# BPE's time to learn from a word grows with the square of its length, so longer ones are cut.
LONGEST_WORD = 256
# Letters, digits, signs and spaces. An endless word is too long a run of one kind.
KINDS_OF_CHARACTER = (r"[^\W\d_]", r"\d", r"[^\w\s]|_", r"\s")
ENDLESS_WORD = re.compile(
    "|".join(f"(?<!{kind})(?:{kind}){{{LONGEST_WORD + 1},}}" for kind in KINDS_OF_CHARACTER)
)


def train_tokenizer(texts: Iterable[str], vocab_size: int, kind: str = "bpe") -> Tokenizer:
    """Learn a tokenizer of `vocab_size` entries in all, or fewer if the text is short."""
    if kind not in KINDS:
        raise CompanionError(f"There is no `{kind}` tokenizer. {did_you_mean(kind, KINDS)}")
    if vocab_size < SMALLEST_VOCABULARY:
        raise CompanionError(
            f"A vocabulary of {vocab_size} is too small. The 256 bytes and "
            f"{len(CONTROL_TOKENS)} control tokens alone need {SMALLEST_VOCABULARY}."
        )
    if vocab_size > LARGEST_VOCABULARY:
        raise CompanionError(f"A vocabulary can have {LARGEST_VOCABULARY:,} entries at most.")
    model = None
    if kind == "bpe":
        backend = _byte_level_bpe(texts, vocab_size)
    elif kind == "char":
        backend = _characters(texts, vocab_size)
    else:
        model = sentencepiece.train(texts, vocab_size)
        backend, _ = sentencepiece.convert(model)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": OUR_TEMPLATE,
    }
    return Tokenizer(backend.to_str(), settings, sentencepiece_model=model)


def _in_short_words(texts: Iterable[str]) -> Iterator[str]:
    """The same texts, cut inside any endless word, such as a genome."""
    for text in texts:
        start = 0
        for word in ENDLESS_WORD.finditer(text):
            for cut in range(word.start() + LONGEST_WORD, word.end(), LONGEST_WORD):
                yield text[start:cut]
                start = cut
        yield text[start:]


def _byte_level_bpe(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # GPT-2's pattern
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_in_short_words(texts), trainer)
    return backend


def _characters(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    """BPE with no merges: a token for each common character, and bytes for the rest."""
    counts = Counter(chain.from_iterable(texts))
    del counts["▁"]  # in a vocabulary like this one, it would stand for a space
    common = [character for character, _ in counts.most_common(vocab_size - SMALLEST_VOCABULARY)]
    pieces = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(common)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(CONTROL_TOKENS)
    return backend
