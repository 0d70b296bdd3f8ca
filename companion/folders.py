"""Write, replace and remove whole folders, and never lose a file that we did not write.

A folder that we may replace one day lists its files, with their checksums, in `.files.json`.
"""

import itertools
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from companion.console import note
from companion.errors import CompanionError
from companion.files import draft_of, flush_to_disk, read_json, rename, write_json

LISTING = ".files.json"
# What we may have written in a folder from before there were listings.
USUAL_FILES = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|chat_template\.jinja"
    r"|(adapter_model|model|(model|trainer_state)-\d+-of-\d+)\.safetensors(\.index\.json)?"
    r"|trainer_state\.pt"
)


@contextmanager
def new_folder(path: Path, listed: bool = True) -> Iterator[Path]:
    """Yield a draft folder, which takes the name `path` only once it is whole.

    If there was a folder of that name, whatever someone else put in it moves into the new one.
    """
    draft = draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        files = sorted(draft.iterdir())
        for file in files:
            if not file.is_symlink() and file.stat().st_nlink == 1:  # a link is not ours to open
                flush_to_disk(file)
        if listed:
            write_json(draft / LISTING, {file.name: _checksum(file) for file in files})
        if path.exists():
            rename(path, _free(path.with_name(f".{path.name}.old")))
        rename(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for old in path.parent.iterdir():  # a crash just here may have left an earlier one too
        if old.name.startswith(f".{path.name}.old"):
            _move_theirs(old, path)
            shutil.rmtree(old, ignore_errors=True)


def _move_theirs(old: Path, new: Path) -> None:
    """Move into the new folder whatever someone else had put in the old one."""
    for entry in not_ours(old):
        target = new / entry.name
        if target.exists():
            target = _free(new / f"{entry.name}.yours")
            note(f"{new / entry.name} has been written anew. Your own is kept as {target.name}.")
        rename(entry, target)


def remove_folder(path: Path) -> None:
    """Remove a folder of ours, unless someone has put something in it.

    It is hidden first, so that a crash cannot leave half of it in view.
    """
    if not not_ours(path):
        old = _free(path.with_name(f".{path.name}.removed"))
        rename(path, old)
        shutil.rmtree(old, ignore_errors=True)


def set_aside(path: Path, why: str) -> Path:
    """Give a folder a name that says why it is not used, such as `step-000100.damaged`."""
    target = _free(path.with_name(f"{path.name}.{why}"))
    rename(path, target)
    return target


def was_written_by_us(folder: Path) -> bool:
    return (folder / LISTING).is_file()


def listed_files(folder: Path) -> list[Path]:
    """What we wrote there, whether or not it still is."""
    return [folder / name for name in _listing(folder) or {}]


def not_ours(folder: Path) -> list[Path]:
    """What we did not write, or what has been changed since we did."""
    entries = [entry for entry in sorted(folder.iterdir()) if entry.name != LISTING]
    listing = _listing(folder)
    if listing is None:
        return [entry for entry in entries if not USUAL_FILES.fullmatch(entry.name)]
    return [e for e in entries if not e.is_file() or listing.get(e.name) != _checksum(e)]


def damaged_file(folder: Path) -> Path | None:
    """The first listed file that is missing or changed. An edited settings file does not count."""
    for name, checksum in (_listing(folder) or {}).items():
        file = folder / name
        if not file.is_file() or (checksum != _checksum(file) and not _is_readable_text(file)):
            return file
    return None


def _is_readable_text(file: Path) -> bool:
    with suppress(CompanionError):
        return file.suffix == ".jinja" or (file.suffix == ".json" and bool(read_json(file)))
    return False


def _listing(folder: Path) -> dict[str, str] | None:
    with suppress(OSError, CompanionError):
        return read_json(folder / LISTING)
    return None


def _checksum(file: Path) -> str:
    """CRC-32, which finds accidental damage at several times the speed of SHA-256."""
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _free(path: Path) -> Path:
    """`path` or, if that is taken, the first of `path-2`, `path-3`, ... that is not."""
    numbered = (path.with_name(f"{path.name}-{n}") for n in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


@contextmanager
def output_folder(path: Path) -> Iterator[Path]:
    """`new_folder` for a place that the user names. If it exists, empty, it is filled and not
    replaced, since it may be a mount point or a shell's working folder."""
    refuse_to_overwrite(path)
    target = path / "output" if path.exists() else path.resolve()
    with new_folder(target, listed=False) as draft:
        yield draft
    if target.parent == path:
        for file in target.iterdir():
            rename(file, path / file.name)
        target.rmdir()


def refuse_to_overwrite(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise CompanionError(f"{path} already exists and is not empty. Choose a new folder.")
