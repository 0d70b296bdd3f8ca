"""The recipe's `data` section. The descriptions here become the book's reference."""

from typing import Literal

from companion.recipe.values import Count, Name, Names, Section, Shares

EMBEDDED_CORPORA = ("stories", "python-docs")


class DataSettings(Section):
    train: Names
    """A file, folder, glob, hub data set or embedded corpus, or a list of them."""
    val: Names | None = None
    """Validation data. If unset, a twentieth of `data.train` is held out."""
    split: Shares | None = None
    """In place of `data.val`, divide `data.train` for training, validation and test: `949,50,1`."""
    max_tokens: Count | None = None
    """Stop reading `data.train` after this many tokens."""
    documents: Literal["auto", "marker", "paragraph", "line", "none"] = "auto"
    """Where a text file's documents end: `auto`, `marker`, `paragraph`, `line` or `none`."""
    packing: bool = False
    """For SFT: fill each row with several whole conversations, which cannot see one another."""
    columns: Names | None = None
    """Which column is which, where the layout is not detected: `prompt=q,response=a`."""
    encoding: Name | None = None
    """The encoding of files that have no byte-order mark. If unset, it is detected."""
    skip_bad: bool = False
    """Leave out and count the records that cannot be read, and do not stop at the first."""
