"""Open compressed files and archives, known by their first bytes, and reach the files inside.

Everything is read once, from start to end, and nothing is written to disk.

From bytes to text, in whichever encoding the file was saved. Every line ends in a newline.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any

import zstandard

from companion.data.records import shown
from companion.errors import CompanionError, first_line

BLOCK = 2**18  # bytes
MOST_LAYERS = 6  # a .tar.gz has two
MOST_IN_MEMORY = 2**28  # bytes of a zip or Parquet file that is itself inside an archive
COMPRESSED_SUFFIXES = {".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip"}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError)


@dataclass(frozen=True)
class Member:
    """One file's bytes, which can be read once."""

    name: str  # for messages
    suffix: str  # that of the file inside: .csv for a.csv.gz
    head: bytes  # the first block
    rest: Iterator[bytes]
    path: Path | None = None  # where it is a plain file on disk

    def blocks(self) -> Iterator[bytes]:
        return chain([self.head], self.rest)

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Blocks(self.blocks()))

    def seekable(self) -> IO[bytes]:
        """For the formats that keep their index at the end."""
        if self.path:
            return self.path.open("rb")
        copy = io.BytesIO()
        for block in self.blocks():
            if copy.tell() + copy.write(block) > MOST_IN_MEMORY:
                raise CompanionError(
                    f"{self.name} cannot be read inside an archive, because it is larger than "
                    f"{MOST_IN_MEMORY // 2**20} MB. Unpack it first."
                )
        copy.seek(0)
        return copy


def members(path: Path, left_out: list[str] | None = None) -> Iterator[Member]:
    """`left_out` gets the names of an archive's hidden files and links."""
    with path.open("rb") as file:
        whole = _member(str(path), path.name, file, path)
        yield from _unwrap(whole, path.name, 0, [] if left_out is None else left_out)


def _member(name: str, file_name: str, file: Any, path: Path | None = None) -> Member:
    def blocks() -> Iterator[bytes]:
        with _damage(name):
            while block := file.read(BLOCK):
                yield block

    rest = blocks()
    return Member(name, PurePosixPath(file_name).suffix.lower(), next(rest, b""), rest, path)


def _unwrap(outer: Member, file_name: str, layers: int, left_out: list[str]) -> Iterator[Member]:
    if layers > MOST_LAYERS:
        raise CompanionError(f"{outer.name} is packed over {MOST_LAYERS} deep. Unpack it first.")
    if file := _decompressed(outer):
        if outer.suffix in COMPRESSED_SUFFIXES:
            file_name = file_name[: -len(outer.suffix)]
        yield from _unwrap(_member(outer.name, file_name, file), file_name, layers + 1, left_out)
    elif (is_zip := outer.head[:4] in (b"PK\3\4", b"PK\5\6")) or _is_tar(outer.head):
        found = False
        for inside, file in _zipped(outer) if is_zip else _tarred(outer):
            if file is None or any(map(_is_hidden, PurePosixPath(inside).parts)):
                left_out.append(inside)
            else:
                member, found = _member(f"{outer.name}/{shown(inside, 200)}", inside, file), True
                yield from _unwrap(member, inside, layers + 1, left_out)
        if not found:
            raise CompanionError(f"The archive {outer.name} holds no files.")
    else:
        yield outer


def _decompressed(member: Member) -> Any:
    if member.head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=member.stream())
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P)", member.head):
        return bz2.BZ2File(member.stream())
    if member.head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(member.stream())
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", member.head):
        return io.BufferedReader(_Blocks(_unzstd(member.stream())))
    return None


def _unzstd(file: IO[bytes]) -> Iterator[bytes]:
    """The library's own reader takes a download that broke off for a whole file."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    while data := file.read(1024):  # a little at a time, since it may swell enormously
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends too soon")


def _is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name != "..")


def _zipped(member: Member) -> Iterator[tuple[str, IO[bytes]]]:
    with member.seekable() as file, _damage(member.name), zipfile.ZipFile(file) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise CompanionError(
                f"{member.name} is a spreadsheet or a document. Save it as CSV or as plain text."
            )
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename.split("/")):
            if not entry.is_dir():
                try:
                    inside = archive.open(entry)
                except RuntimeError:
                    raise CompanionError(
                        f"{member.name} has a password, or a kind of compression that Python "
                        "lacks. Unpack it first."
                    ) from None
                with inside:
                    yield entry.filename, inside


def _tarred(member: Member) -> Iterator[tuple[str, IO[bytes] | None]]:
    with _damage(member.name), tarfile.open(fileobj=member.stream(), mode="r|") as archive:
        for entry in archive:
            if not entry.isdir():
                yield entry.name, archive.extractfile(entry) if entry.isfile() else None
    for _ in member.rest:  # a checksum comes at the very end
        pass


@contextmanager
def _damage(name: str) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, zipfile.BadZipFile) as error:
        raise CompanionError(
            f"{name} is damaged or incomplete ({first_line(error)}). Fetch or copy it again."
        ) from None


class _Blocks(io.RawIOBase):
    """Blocks of bytes, as the file that a library expects."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks, self.left = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.left = self.left or memoryview(next(self.blocks, b""))
        count = min(len(buffer), len(self.left))
        buffer[:count], self.left = self.left[:count], self.left[count:]
        return count


CHARACTERS_AT_ONCE = 2**18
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
        while len(held) >= CHARACTERS_AT_ONCE:
            yield held[:CHARACTERS_AT_ONCE]
            held = held[CHARACTERS_AT_ONCE:]
    if held:
        yield held
