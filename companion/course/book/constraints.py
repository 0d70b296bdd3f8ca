"""Print constraints.txt: the version installed here of each package that the course needs."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

HEADING = """\
# The versions that the course was tested with, which `python run.py` installs.
# PyTorch and what it pins are left out, so that any build of it fits.
# To refresh this file, see "Tested versions" in book/install.md."""
# Builds of torch disagree on these. What only torch needs, such as sympy, is never reached.
LEFT_OUT = {"torch", "triton", "setuptools"}
PYTHONS = [f"3.{minor}.{patch}" for minor in range(11, 30) for patch in range(30)]


def needed(project: str) -> list[str]:
    """Follow the requirements, so that whatever else is in this environment stays out."""
    root = Requirement(project)
    waiting, seen = [root], set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if name not in LEFT_OUT and (name, extra) not in seen:
                seen.add((name, extra))
                waiting += _requirements(name, extra)
    return sorted({name for name, _ in seen} - {canonicalize_name(root.name)})


def pin(name: str) -> str:
    """A version that refuses some of our Pythons is pinned only for the others."""
    about = metadata.metadata(name)
    limits = sorted(
        f'python_full_version {limit.operator} "{limit.version}"'
        for limit in SpecifierSet(",".join(about.get_all("Requires-Python", [])))
        if not all(map(limit.contains, PYTHONS))
    )
    return f"{name}=={about['Version']}" + (f"; {' and '.join(limits)}" if limits else "")


def _requirements(name: str, extra: str) -> Iterator[Requirement]:
    for requirement in map(Requirement, metadata.requires(name) or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            yield requirement


if __name__ == "__main__":
    print(HEADING, *map(pin, needed("build-a-llama[all]")), sep="\n")
