"""Open compressed files and archives, known by their first bytes, and reach the files inside.

Everything is read once, from start to end, and nothing is written to disk.
"""

import bz2
import gzip
import io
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

from companion.data.rows import shown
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
