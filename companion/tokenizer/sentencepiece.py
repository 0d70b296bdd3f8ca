"""SentencePiece's `tokenizer.model`: train one, convert it to `tokenizer.json`, or add pieces.

The library is optional, so each function imports it when it is called.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from companion.errors import CompanionError, first_line, how_to_install, require
from companion.tokenizer.chat import CONTROL_TOKENS

RESERVED = len(CONTROL_TOKENS) + 1 + 256  # SentencePiece insists on an <unk>, which goes unused
# Two tokenizers that give the same ids for this awkward text are taken to be the same.
PROBE = "Don't  stop: the unbelievable x² costs 1234.50!\n\t你好 مرحبا 🙂"


def train(texts: Iterable[str], vocab_size: int) -> bytes:
    """The bytes of a new `tokenizer.model`: BPE that can spell any text."""
    spm = require("sentencepiece", "sentencepiece", "A SentencePiece tokenizer")
    if vocab_size < RESERVED + 4:
        raise CompanionError(f"A SentencePiece vocabulary needs at least {RESERVED + 4} entries.")

    # The library gives a piece to every character that it sees. Chinese has thousands, so show
    # it only as many as leave room for merges. The others are spelled in bytes.
    texts = [*texts, " "]  # a space must have a piece, or it would be spelled as the bytes of ▁
    counts = Counter(chain.from_iterable(texts))
    for character in "\0\t\r\n▁▅":  # these mean something to the trainer itself
        del counts[character]
    common = "".join(c for c, _ in counts.most_common((vocab_size - RESERVED) * 3 // 4))
    if not common.strip():
        raise CompanionError("There is no text to train a tokenizer on.")
    stretch = re.compile(f"[ {re.escape(common)}]{{1,1000}}")

    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=(part for text in texts for part in stretch.findall(text)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="▁",
        split_digits=True,
        allow_whitespace_only_pieces=True,
        # With these four, decoding gives back the exact text.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        control_symbols=CONTROL_TOKENS,
        unk_id=len(CONTROL_TOKENS),
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


def convert(model: bytes) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """A tokenizer that gives the library's ids, and the spellings of its BOS and EOS tokens."""
    spm = require("sentencepiece", "sentencepiece", "A SentencePiece tokenizer")
    original = spm.SentencePieceProcessor(model_proto=model)
    ids = range(original.vocab_size())

    # SentencePiece writes a space as ▁, and so cannot tell the two apart. We write real spaces.
    vocab = {original.id_to_piece(i).replace("▁", " "): i for i in ids}
    control = [p for p, i in vocab.items() if original.is_control(i) or original.is_unknown(i)]
    ordinary = {p for p, i in vocab.items() if not original.is_byte(i)} - set(control)

    # It keeps no list of merges: it joins whichever neighbours make the best-scoring piece.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ordinary, key=lambda p: (-original.get_score(vocab[p]), vocab[p]))
        for cut in range(1, len(piece))
        if piece[:cut] in ordinary and piece[cut:] in ordinary
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.add_special_tokens(control)
    if not any(re.search("[^ ] ", piece) for piece in ordinary):  # no piece spans words, so split
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(" *[^ ]+"), "isolated")
    decoding = [decoders.ByteFallback(), decoders.Fuse()]
    if original.normalize("a") == "▁a":  # LLaMA 2's own puts a space before every text
        backend.normalizer = normalizers.Prepend(" ")
        decoding.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoding)

    if backend.encode(PROBE).ids != original.encode(PROBE):
        raise CompanionError(
            "Only SentencePiece models of LLaMA's kind can be read: BPE, with byte fallback and "
            "no normalisation. Put this model's tokenizer.json beside it."
        )
    ends = {"bos_token": original.bos_id(), "eos_token": original.eos_id()}
    named = {name: original.id_to_piece(i) for name, i in ends.items() if i >= 0}
    if bos := named.get("bos_token"):
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, original.bos_id())]
        )
    return backend, named


def as_configured(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], added: dict[str, int]
) -> tokenizers.Tokenizer:
    """What Transformers makes of a `tokenizer.model`, given the files beside it.

    `settings` is tokenizer_config.json, and `added` is the older added_tokens.json.
    """
    if "Llama" in settings.get("tokenizer_class", ""):
        backend = _with_metaspace(backend, settings)

    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += settings[key] if isinstance(settings.get(key), list) else []
    named = [token["content"] if isinstance(token, dict) else token for token in named]
    named = [token for token in named if isinstance(token, str)]
    by_id = {i: {"content": token} for token, i in added.items()}
    by_id |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    for i, token in sorted(by_id.items()):
        special = bool(token.get("special")) or token["content"] in named
        options = {key: bool(token.get(key)) for key in ("lstrip", "rstrip", "single_word")}
        new = tokenizers.AddedToken(token["content"], special=special, normalized=False, **options)
        backend.add_tokens([new])
        given = backend.token_to_id(token["content"])
        if given != i:
            raise CompanionError(
                f"The files beside tokenizer.model give {token['content']!r} the id {i}, and by "
                f"its place it would be {given}. Put this model's tokenizer.json beside them."
            )
    backend.add_special_tokens([token for token in named if backend.token_to_id(token) is None])
    if settings.get("add_bos_token") is False:
        backend.post_processor = processors.TemplateProcessing(single="$A")
    return backend


def _with_metaspace(
    backend: tokenizers.Tokenizer, settings: dict[str, Any]
) -> tokenizers.Tokenizer:
    """Transformers' Llama tokenizer spells a space as ▁, and has its own rule for a first one."""
    scheme = "always" if settings.get("legacy") else "first"
    scheme = "never" if settings.get("add_prefix_space") is False else scheme
    parts = json.loads(backend.to_str()) | {"normalizer": None}
    model = parts["model"]
    model["vocab"] = {piece.replace(" ", "▁"): i for piece, i in model["vocab"].items()}
    model["merges"] = [[piece.replace(" ", "▁") for piece in pair] for pair in model["merges"]]
    # It also ranks merges by their piece's id, and not by its score. Runs of spaces then differ.
    model["merges"].sort(key=lambda pair: model["vocab"]["".join(pair)])
    backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if scheme != "never":
        decoding.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoding)
    return backend


def with_pieces(model: bytes, new: dict[int, str], vocab: dict[str, int]) -> bytes:
    """The model with the `new` pieces at their ids. They merge in the order given.

    `vocab` is that of the `tokenizer.json` beside the model, before the change.
    """
    proto = _parse(model)
    pieces = proto.pieces
    ids = {piece.replace(" ", "▁"): i for piece, i in vocab.items()}
    # Only normal pieces are compared: a control token may be renamed in tokenizer.json alone.
    if any(p.type == p.NORMAL and ids.get(p.piece) != i for i, p in enumerate(pieces)):
        raise _unusable("has other pieces than the tokenizer.json beside it")

    # The best score merges first, so new pieces go below all the old. LLaMA's lowest is -1e9,
    # where a step of 1 would be lost in float32.
    lowest = min(piece.score for piece in pieces)
    step = max(1.0, -lowest / 2**21)
    # A piece's id is its place in the list. So tokens that only tokenizer.json has, such as a
    # chat's markers, need a place too.
    names = {i: piece for piece, i in ids.items()}
    for i in range(len(pieces), max(new) + 1):
        pieces.add(piece=names.get(i, f"<unused_{i}>"), score=0, type="CONTROL")
    for rank, (i, text) in enumerate(new.items(), start=1):
        pieces[i].piece = text.replace(" ", "▁")
        pieces[i].score = lowest - rank * step
        pieces[i].type = pieces[i].NORMAL
    proto.trainer_spec.vocab_size = len(pieces)
    # Leave out any sample texts. Older readers refuse the file if those are now cut differently.
    kept = {f.name: value for f, value in proto.ListFields() if f.name != "self_test_data"}
    return type(proto)(**kept).SerializeToString()


def _parse(model: bytes) -> Any:
    """The file as SentencePiece's own `ModelProto`."""
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except Exception as error:  # not only ImportError: protobuf may be of the wrong version
        raise CompanionError(
            f"Extending a tokenizer.model needs the `sentencepiece` extra ({first_line(error)}). "
            f"{how_to_install('sentencepiece')}"
        ) from error
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    with suppress(DecodeError):
        proto = ModelProto.FromString(model)
        if proto.pieces:
            return proto
    raise _unusable("is damaged, or is not a SentencePiece model")


def _unusable(why: str) -> CompanionError:
    return CompanionError(f"This tokenizer.model {why}. Extend a copy of the folder without it.")
