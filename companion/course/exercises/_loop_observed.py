"""For checks that watch an answer at work: what they saw, in words that a card can print."""

from dataclasses import dataclass
from typing import Any

from companion.course.comparing import same


@dataclass(frozen=True, eq=False, repr=False)
class Observed:
    """Compared by its `values`, and shown by its `words`, which complete "Your result is ..."."""

    words: str
    values: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Observed) and same(self.values, other.values, 1e-4)

    def __repr__(self) -> str:
        return self.words
