"""Megatron-LM's data: token ids in NAME.bin, and where each document lies in NAME.idx.

The index is little-endian: a header, an int32 length and then an int64 byte offset for each
sequence, and the int64 number of each document's first sequence, with one more for the end.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from companion.errors import CompanionError
from companion.files import file_digest
from companion.tokenizer import Tokenizer

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the token type, and the two counts
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
TOKENS_AT_ONCE = 2**22
TOKENS_TO_TRY = 4096


def prefix_of(path: Path) -> Path | None:
    """NAME, if `path` is NAME.bin, NAME.idx or, as Megatron's own flags have it, NAME."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    index = Path(f"{prefix}.idx")
    if not index.is_file():
        return None
    with index.open("rb") as file:
        return prefix if file.read(len(MAGIC)) == MAGIC else None


class MegatronPair:
    """A part of a source that is already tokens."""

    def __init__(self, prefix: Path) -> None:
        self.bin, self.idx = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self.name = str(self.bin)
        with self.idx.open("rb") as file:
            header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
        _, version, code, sequences, documents = HEADER.unpack(header)
        if self.idx.stat().st_size < HEADER.size + 12 * sequences + 8 * documents:
            raise CompanionError(f"{self.idx} is cut short. Copy it again.")
        if version != 1 or code not in TOKEN_TYPES:
            raise CompanionError(
                f"{self.idx} has version {version} and token type {code}. We read version 1, with "
                "tokens that are whole numbers."
            )
        self.dtype = np.dtype(TOKEN_TYPES[code])
        self.lengths = np.fromfile(self.idx, "<i4", sequences, offset=HEADER.size)
        offsets = np.fromfile(self.idx, "<i8", sequences, offset=HEADER.size + 4 * sequences)
        if not np.array_equal(offsets, _offsets(self.lengths, self.dtype)):
            raise CompanionError(f"{self.idx} is damaged: its offsets do not fit its lengths.")

        self.tokens = int(self.lengths.sum(dtype=np.int64))
        self.size = self.tokens * self.dtype.itemsize
        if not self.bin.is_file() or self.bin.stat().st_size != self.size:
            raise CompanionError(
                f"{self.bin} is missing or damaged: {self.idx.name} says that it has "
                f"{self.size:,} bytes. Copy both files again."
            )

    def fingerprint(self) -> str:
        return f"{file_digest(self.bin)} megatron {self.dtype.str}"

    def pieces(self, vocab_size: int) -> Iterator[np.ndarray]:
        """Every token, in order, a few million at a time."""
        with self.bin.open("rb") as file:
            for _ in range(0, self.tokens, TOKENS_AT_ONCE):
                piece = np.fromfile(file, self.dtype, TOKENS_AT_ONCE)
                lowest, highest = int(piece.min()), int(piece.max())
                if lowest < 0 or highest >= vocab_size:
                    raise CompanionError(
                        f"{self.bin} holds the token id {lowest if lowest < 0 else highest}, "
                        f"and the tokenizer has {vocab_size:,} entries. Set `tokenizer` to the "
                        "one that made the file."
                    )
                yield piece

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that did not make the files, which do not name theirs.

        The right one decodes the ids, encodes that text, and gets the same ids again. Another
        decodes them to nonsense, which it then divides differently.
        """
        sample = next(self.pieces(tokenizer.vocab_size), np.empty(0))[:TOKENS_TO_TRY].tolist()
        same = total = 0
        for is_control, run in groupby(sample, tokenizer._added.__contains__):
            if not is_control:
                ids = list(run)
                again = set(pairwise(tokenizer.encode(tokenizer.decode(ids))))
                same += sum(pair in again for pair in pairwise(ids))
                total += len(ids) - 1
        if total > 200 and same < 0.95 * total:
            start = tokenizer.decode(sample[:30])
            raise CompanionError(
                f"{self.bin} was made with another tokenizer: in this one, it starts {start!r}. "
                "Set `tokenizer` to the one that made the file."
            )

    def records(self, chat: bool, check: object = None) -> NoReturn:
        raise CompanionError(
            f"{self.bin} holds token ids, and not text. It can only be pretrained on, with no text "
            "files beside it, and with `tokenizer` set to the one that made it."
        )


def write_pair(prefix: Path, documents: Iterable[np.ndarray], vocab_size: int) -> int:
    """Write each document as one sequence, and return the number of tokens."""
    code = 8 if vocab_size < 65_500 else 4  # Megatron's own rule
    dtype, sizes = np.dtype(TOKEN_TYPES[code]), []
    with Path(f"{prefix}.bin").open("wb") as file:
        for document in documents:
            file.write(document.astype(dtype).tobytes())
            sizes.append(len(document))
    if max(sizes, default=0) >= 2**31:
        raise CompanionError("A document is too long for Megatron's index. Use --documents.")
    lengths = np.array(sizes, "<i4")
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1))
        for array in (lengths, _offsets(lengths, dtype), np.arange(len(lengths) + 1, dtype="<i8")):
            file.write(array.tobytes())
    return sum(sizes)


def _offsets(lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ((np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize).astype("<i8")
