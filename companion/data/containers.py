"""From a file on disk to text: undo its compression, open its archives, and decode its bytes.

Each layer is known by its first bytes. Everything is read once, from start to end, and nothing is
written to disk.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import math
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import charset_normalizer
import zstandard

from companion.data.records import shown
from companion.errors import CompanionError, first_line

BLOCK = 2**18  # bytes
SAMPLE_BLOCKS = 8  # so many decide a file's encoding
CHARACTERS_AT_ONCE = 2**18
MOST_LAYERS = 6  # a .tar.gz has two
MOST_IN_MEMORY = 2**28  # bytes of a zip or Parquet file that is itself inside an archive
COMPRESSED_SUFFIXES = {".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip"}
DAMAGE = (
    *(EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError),
    *(zipfile.BadZipFile, NotImplementedError),  # the last for a zip whose version is garbled
)
NOT_TEXT = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"7z\xbc\xaf", b"Rar!\x1a")
LOCK_PREFIX = "~$"  # while a.xlsx is open, Excel keeps ~$a.xlsx beside it
ENCODINGS = [  # those that a file may be found to have, the commonest first
    *("utf_8", "cp1252", "gb18030", "cp1250", "cp1251", "cp1253", "cp1254", "cp1256", "cp1257"),
    *("cp932", "cp949", "big5", "euc_jp", "koi8_r", "iso8859_2", "mac_roman", "cp850"),
]
USUAL = ("cp1252", "gb18030")  # what Windows saves in, in Western Europe, America and China
LIKE_1252 = ("cp1250", "cp1254", "cp1257", "iso8859_2")  # the library cannot tell them from it
NAME_IT = "Save the file as UTF-8, or name its encoding with --encoding or data.encoding."

# It stands in for bytes that cannot be decoded, so that only their own record is bad.
UNREADABLE = "\udcff"
codecs.register_error("companion", lambda error: (UNREADABLE, error.end))


@dataclass(frozen=True)
class Member:
    """The bytes of one file, on disk or in an archive. They can be read once."""

    name: str  # for messages
    file_name: PurePosixPath  # a.csv, once a.csv.gz is decompressed
    head: bytes  # the first block
    rest: Iterator[bytes]
    path: Path | None = None  # if it is a plain file on disk

    @property
    def suffix(self) -> str:
        return self.file_name.suffix.lower()

    @property
    def is_workbook(self) -> bool:
        """An .xlsx or .ods file is the only zip that `members` leaves shut. The other is .xls."""
        return self.head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0"))

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Blocks(chain([self.head], self.rest)))

    def seekable(self) -> IO[bytes]:
        """The bytes as a file that can seek, for the formats that keep their index at the end."""
        if self.path:
            return self.path.open("rb")
        copy = io.BytesIO()
        for block in chain([self.head], self.rest):
            if copy.tell() + copy.write(block) > MOST_IN_MEMORY:
                raise CompanionError(
                    f"{self.name} cannot be read inside an archive, because it is larger than "
                    f"{MOST_IN_MEMORY // 2**20} MB. Unpack it first."
                )
        copy.seek(0)
        return copy


def members(path: Path, left_out: list[str] | None = None) -> Iterator[Member]:
    """The file, or each file inside it. `left_out` gets the names of hidden files and links."""
    with path.open("rb") as file:
        whole = _member(str(path), path.name, file, path)
        yield from _unwrap(whole, 0, [] if left_out is None else left_out)


def _member(name: str, file_name: str, file: Any, path: Path | None = None) -> Member:
    def blocks() -> Iterator[bytes]:
        with reporting_damage(name):
            while block := file.read(BLOCK):
                yield block

    rest = blocks()
    return Member(name, PurePosixPath(file_name), next(rest, b""), rest, path)


def _unwrap(outer: Member, layers: int, left_out: list[str]) -> Iterator[Member]:
    if layers > MOST_LAYERS:
        raise CompanionError(f"{outer.name} is packed over {MOST_LAYERS} deep. Unpack it first.")
    is_zip = outer.head[:4] in (b"PK\3\4", b"PK\5\6")
    is_tar = outer.head[257:265] in (b"ustar\x0000", b"ustar  \0")
    if is_zip and not outer.path:  # it is read twice: for its names, and then for its files
        outer = replace(outer, head=outer.seekable().read(), rest=iter([]))
    if file := _decompressed(outer):
        name = outer.file_name.stem if outer.suffix in COMPRESSED_SUFFIXES else outer.file_name.name
        yield from _unwrap(_member(outer.name, name, file), layers + 1, left_out)
    elif is_tar or (is_zip and not _holds_a_workbook(outer)):
        found = False
        for name, file in _zipped(outer) if is_zip else _tarred(outer):
            if file is None or any(map(_is_hidden, PurePosixPath(name).parts)):
                left_out.append(name)
            else:
                found = True
                member = _member(f"{outer.name}/{shown(name, 200)}", name, file)
                yield from _unwrap(member, layers + 1, left_out)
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
    """Decompress, and raise if the file is cut short, which the library's reader does not."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    while data := file.read(1024):  # a little at a time, since it may swell enormously
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends too soon")


def _is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith((".", LOCK_PREFIX)) and name != "..")


def _holds_a_workbook(member: Member) -> bool:
    """Whether a zip is a spreadsheet. Any other office document is refused."""
    damage = reporting_damage(member.name, RuntimeError)
    with member.seekable() as file, damage, zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        kind = archive.open("mimetype").read(100) if "mimetype" in names else b""
    if b"opendocument.spreadsheet" in kind or names & {"xl/workbook.xml", "xl/workbook.bin"}:
        return True
    if names & {"[Content_Types].xml", "mimetype"}:
        raise CompanionError(f"{member.name} is an office document. Save it as CSV or plain text.")
    return False


def _zipped(member: Member) -> Iterator[tuple[str, IO[bytes]]]:
    with member.seekable() as file, reporting_damage(member.name), zipfile.ZipFile(file) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename.split("/")):
            if entry.is_dir():
                continue
            try:
                inside = archive.open(entry)
            except RuntimeError:
                raise CompanionError(
                    f"{member.name} has a password, or a kind of compression that Python lacks. "
                    "Unpack it first."
                ) from None
            with inside:
                yield entry.filename, inside


def _tarred(member: Member) -> Iterator[tuple[str, IO[bytes] | None]]:
    with reporting_damage(member.name), tarfile.open(fileobj=member.stream(), mode="r|") as tar:
        for entry in tar:
            if not entry.isdir():
                yield entry.name, tar.extractfile(entry) if entry.isfile() else None
    for _ in member.rest:  # a checksum comes at the very end
        pass


@contextmanager
def reporting_damage(name: str, *more: type[Exception]) -> Iterator[None]:
    """Turn the errors that a damaged file causes, and any `more`, into a message."""
    errors: tuple[type[Exception], ...] = (*DAMAGE, *more)
    try:
        yield
    except errors as error:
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


class Decoded:
    """A member as text, in which every line ends in a newline. Iterating gives blocks of it.

    `head` is the first block, to tell the format by. Warnings about the file go into `notes`.
    """

    def __init__(self, member: Member, encoding: str | None, notes: list[str]) -> None:
        self.name, self.notes, self._doubt = member.name, notes, ""
        declared = json.detect_encoding(member.head)  # by a byte-order mark, or UTF-16's zeros
        if encoding in ("utf-16", "utf-32"):  # Python reads these two only with a mark
            encoding = declared if declared.startswith(encoding) else f"{encoding}-le"
        if declared in ("utf-8-sig", "utf-16", "utf-32") or (declared != "utf-8" and not encoding):
            encoding = declared
        _refuse_other_files(member, member.head[:4096].decode(encoding or "ascii", "replace"))

        start = member.head + b"".join(islice(member.rest, SAMPLE_BLOCKS - 1))
        is_cut = len(start) == SAMPLE_BLOCKS * BLOCK  # perhaps in the middle of a character
        sample = start.rstrip(bytes(range(128, 256))) if is_cut else start
        self.encoding = encoding or self._encoding_of(sample)
        self.head = self._open(iter([start])).read(CHARACTERS_AT_ONCE)
        self._file = self._open(chain([start], member.rest))

    def _open(self, blocks: Iterator[bytes]) -> IO[str]:
        return io.TextIOWrapper(io.BufferedReader(_Blocks(blocks)), self.encoding, "companion")

    @property
    def file(self) -> IO[str]:
        if self._doubt:
            raise CompanionError(self._doubt)
        return self._file

    def read(self, at_least: int = 0) -> str:
        return self.file.read(max(at_least, CHARACTERS_AT_ONCE))

    def __iter__(self) -> Iterator[str]:
        return iter(self.read, "")

    def note(self, finding: str) -> None:
        self.notes.append(f"{self.name} {finding}")

    def unreadable(self) -> str:
        """The message for a record that has UNREADABLE in it."""
        name = codecs.lookup(self.encoding).name.upper().removesuffix("-SIG")
        return f"this is not {name} text, as the rest of the file is. {NAME_IT}"

    def _encoding_of(self, sample: bytes) -> str:
        """The library's choice. If it is not a clear one, reading the file is refused."""
        lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
        matches = charset_normalizer.from_bytes(
            lines, steps=20, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
        )
        best = matches.best()
        if best is None or any(match.encoding == "utf_8" for match in matches):
            return "utf_8"
        # The readings that score about as well as the best, each under its commonest name.
        close = {
            min(match.could_be_from_charset, key=ENCODINGS.index): match
            for match in matches
            if match.chaos <= best.chaos + 0.03 and match.coherence >= best.coherence - 0.1
        }
        for name in USUAL:  # such an encoding wins a tie, except with the look-alikes of cp1252
            match = close.get(name)
            if match and match.chaos <= best.chaos and match.coherence >= best.coherence:
                close = {each: close[each] for each in close if each == name or each in LIKE_1252}
        readings = {name: _excerpt(str(match)) for name, match in close.items()}
        as_utf8 = sample.decode("utf-8", "replace")
        if len(re.findall(r"[^\0-\x7f]", as_utf8)) >= 2 * as_utf8.count("\ufffd"):
            readings["utf-8, with a few damaged bytes"] = _excerpt(as_utf8)
        options = " or ".join(f"{name} ({excerpt})" for name, excerpt in readings.items())
        if len(readings) > 1 or best.chaos > 0.2:
            line = as_utf8.count("\n", 0, as_utf8.index("\ufffd")) + 1
            self._doubt = (
                f"{self.name}, line {line}: this is not UTF-8, and the encoding is not clear. "
                f"It may be {options}. {NAME_IT}"
            )
        else:
            self.note(f"is not UTF-8, and was read as {options}. If that looks wrong: {NAME_IT}")
        return next(iter(readings))


def _excerpt(text: str) -> str:
    """The first words that have a character beyond ASCII, in quotes."""
    words = islice(re.finditer(r"\w{,9}[^\0-\x7f]\w{,9}", text), 9)
    return f'"{shown(" ".join(word[0] for word in words))}"'


def _refuse_other_files(member: Member, start: str) -> None:
    if start.startswith("{\\rtf"):
        raise CompanionError(
            f"{member.name} is Rich Text (RTF), which is mostly markup. Save it as plain text."
        )
    if start.startswith("version https://git-lfs.github.com/spec/"):
        raise CompanionError(
            f"{member.name} is only Git LFS's pointer to the data. Run `git lfs pull`."
        )
    if member.head.startswith(NOT_TEXT) or start.count("\0") > 2:
        raise CompanionError(
            f"{member.name} is neither plain text nor a kind of data file that we read. Save it "
            "as text, JSONL, CSV or Parquet, or leave it out."
        )
