"""From bytes to text, in whichever encoding the file was saved. Every line ends in a newline."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import chain

from companion.data.containers import Member
from companion.data.rows import shown
from companion.errors import CompanionError

BLOCK = 2**18  # characters
# It stands in for bytes that cannot be decoded, so that only their own record is bad.
UNREADABLE = "\udcff"
codecs.register_error("companion", lambda error: (UNREADABLE, error.end))

# Only the first is ever chosen. The others are there so that they are not mistaken for it.
SCRIPTS = ["gb18030", "big5", "cp932", "cp949", "cp1251", "koi8_r", "cp1253", "cp1256"]
NOT_TEXT = (b"%PDF-", b"\xd0\xcf\x11\xe0", b"\x89PNG", b"\xff\xd8\xff", b"7z\xbc\xaf", b"Rar!\x1a")


class Decoded:
    """A file as blocks of text. `encoding` is known once the first letter beyond ASCII is."""

    def __init__(self, member: Member, encoding: str | None, notes: list[str] | None = None):
        self.name, self._notes = member.name, [] if notes is None else notes
        marked = json.detect_encoding(member.head)  # a byte-order mark, or UTF-16's zeros
        if encoding in ("utf-16", "utf-32"):  # these two names demand a mark
            encoding = marked if marked.startswith(encoding) else f"{encoding}-le"
        has_mark = marked in ("utf-8-sig", "utf-16", "utf-32")
        self.encoding = marked if has_mark else encoding or (marked if marked != "utf-8" else None)
        start = member.head[:4096].decode(self.encoding or "ascii", "replace")
        if start.startswith("{\\rtf"):
            raise CompanionError(
                f"{self.name} is Rich Text (RTF), which is mostly markup. Save it as plain text."
            )
        if member.head.startswith(NOT_TEXT) or start.count("\0") > 2:
            raise CompanionError(
                f"{self.name} is neither plain text nor a kind of data file that we read. Save it "
                "as text, JSONL, CSV or Parquet, or leave it out."
            )
        self._rest = _even(self._decode(member.blocks()))
        self.head = next(self._rest, "")

    def __iter__(self) -> Iterator[str]:
        return chain([self.head], self._rest)

    def note(self, finding: str) -> None:
        self._notes.append(f"{self.name} {finding}")

    def unreadable(self) -> str:
        name = (self.encoding or "").upper().removesuffix("-SIG")
        return (
            f"this is not {name} text, as the rest of the file is. Save the file as UTF-8, or "
            "name its encoding with --encoding or data.encoding."
        )

    def _decode(self, blocks: Iterator[bytes]) -> Iterator[str]:
        newlines, decoder = io.IncrementalNewlineDecoder(None, translate=True), None
        for block in blocks:
            if not self.encoding and block.isascii():  # which all the candidates agree on
                yield newlines.decode(block.decode())
                continue
            if not self.encoding:
                block += next(blocks, b"")
                self.encoding = self._detect(block)
            decoder = decoder or codecs.getincrementaldecoder(self.encoding)("companion")
            yield newlines.decode(decoder.decode(block))
        yield newlines.decode(decoder.decode(b"", True) if decoder else "", final=True)

    def _detect(self, data: bytes) -> str:
        text = codecs.getincrementaldecoder("utf-8")("companion").decode(data + b"\n")
        wrong = text.count(UNREADABLE)
        if len(text) - len(text.encode("ascii", "ignore")) >= 2 * wrong:
            return "utf-8"  # perhaps with a few damaged records

        lines = [line for line in data.splitlines() if not line.isascii()]
        fits = _encodings_that_fit(b"\n".join(lines[:-1][:2000] if len(lines) > 99 else lines))
        for encoding, name in (("cp1252", "Windows-1252"), ("gb18030", "GB18030")):
            if encoding in fits:
                words = re.findall(r"\w{,9}[^\0-\x7f]\w{,9}", lines[0].decode(encoding, "replace"))
                self.note(
                    f'is not UTF-8, and was read as {name}: "{shown(" ".join(words))}". If that '
                    "looks wrong, name the encoding with --encoding or data.encoding."
                )
                return encoding
        raise CompanionError(
            f"{self.name} is not UTF-8, and its encoding is not clear"
            + (f": it may be {' or '.join(fits)}" if fits else "")
            + ". Save it as UTF-8, or name its encoding with --encoding or data.encoding."
        )


def _encodings_that_fit(sample: bytes) -> list[str]:
    from charset_normalizer import from_bytes

    # Western accents and quotes come singly. In other scripts every byte of a word is high.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if sum(run for run in runs if run > 3) < 0.3 * sum(runs):
        return ["cp1252"] if from_bytes(sample, cp_isolation=["cp1252"], threshold=0.5) else []
    matches = from_bytes(sample, cp_isolation=SCRIPTS, preemptive_behaviour=False)
    if not (best := matches.best()):
        return []
    return [
        encoding
        for match in matches
        if match.chaos <= best.chaos + 0.02 and match.coherence >= best.coherence - 0.1
        for encoding in match.could_be_from_charset
    ]


def _even(texts: Iterator[str]) -> Iterator[str]:
    """Blocks of one size, so that a long text is cut in the same places in every encoding."""
    held = ""
    for text in texts:
        held += text
        while len(held) >= BLOCK:
            yield held[:BLOCK]
            held = held[BLOCK:]
    if held:
        yield held
