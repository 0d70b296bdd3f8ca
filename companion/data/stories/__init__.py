"""The embedded corpus `stories`: short synthetic children's stories, with questions about them.

    tale = story(7, "val")
    question = tale.questions[0]
    tale.prompt(question)                   # what a model reads
    question.is_correct(question.answer)    # True; works on any reply

A story is one of the plots in `plots/`, with a wording drawn for each sentence and its blanks
filled from `words.py`. The generator knows what went into each blank, so a program can mark the
answer to a question.

The words that fill the blanks in a plot.

Names, places, things, colours, friends and snacks are the answers to questions. No word is in two
of these lists, and none may appear in a plot's own text.

Reads the plots, which are plain text files in `plots/`.

    # a title starts a plot

    Each block of lines is one step of the plot.
    Each line of a block is [a|one] way to [tell|word] that step.

    Blanks such as {name} are filled in last.

Any line of a block must make sense after any line of the block before. Write "a" before a blank:
it becomes "an" where it has to.

Questions about a story, and how a reply is marked.

Draws a story: first its facts, then a plot and a wording for each step, then its questions.
"""

import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple, TypedDict, TypeVar

# fmt: off
GIRLS = (
    "Mia", "Zoe", "Ava", "Lena", "Nora", "Priya", "Sara", "Yuki", "Amara", "Ines", "Mei", "Tess",
)
BOYS = (
    "Tom", "Ben", "Leo", "Omar", "Finn", "Ravi", "Hugo", "Kofi", "Ivan", "Noah", "Diego", "Jun",
)
NAMES = GIRLS + BOYS

# All are outdoors, and all follow "at the".
PLACES = (
    "park", "beach", "farm", "pond", "lake", "river", "market", "castle",
    "fair", "harbour", "orchard", "windmill", "playground", "waterfall", "lighthouse", "campsite",
)

# Each group has its own file of plots, so that nobody wears a drum or plays a bucket.
THINGS_BY_GROUP = {
    "clothes": ("hat", "scarf", "cap", "cape", "jacket"),
    "containers": ("bucket", "basket", "box", "bowl", "pot"),
    "instruments": ("drum", "trumpet", "flute", "fiddle", "banjo"),
    "toys": ("robot", "truck", "rocket", "train", "tractor"),
}
THINGS = tuple(thing for group in THINGS_BY_GROUP.values() for thing in group)

COLOURS = (
    "red", "blue", "green", "yellow", "pink", "purple",
    "orange", "brown", "black", "white", "grey", "silver",
)

# All are small and furry, with paws, a nose and a tail.
FRIENDS = (
    "fox", "rabbit", "puppy", "kitten", "otter", "badger", "squirrel", "mouse",
    "beaver", "raccoon", "monkey", "ferret", "weasel", "mole", "hamster", "chipmunk",
)

SNACKS = (
    "apple", "pear", "plum", "peach", "banana", "carrot",
    "muffin", "bun", "biscuit", "cracker", "pancake", "sandwich",
)

# These add variety, and no question asks about them.
TRAITS = (
    "little", "small", "young", "kind", "cheerful", "clever", "curious", "lively", "friendly",
)
TIMES = (
    "One day", "One morning", "One afternoon", "Last summer", "Last spring", "Long ago",
    "On Monday", "On Friday", "On Saturday", "One Sunday", "After breakfast", "One fine day",
)
# fmt: on


Line = tuple[str, ...]  # every way to settle the [square|brackets] of one line
Step = tuple[Line, ...]


@dataclass(frozen=True)
class Plot:
    title: str
    steps: tuple[Step, ...]


def expand(line: str) -> Line:
    """Turn "a [big|small] step" into ("a big step", "a small step")."""
    options = (piece.split("|") for piece in re.split(r"[\[\]]", line))
    return tuple("".join(pieces) for pieces in product(*options))


@cache
def plots_about(group: str) -> tuple[Plot, ...]:
    """The plots that suit one group of things, such as "toys"."""
    source = files("companion.data.stories") / "plots" / f"{group}.txt"
    plots = []
    for section in source.read_text(encoding="ascii").split("# ")[1:]:
        title, *blocks = section.strip().split("\n\n")
        steps = tuple(tuple(expand(line) for line in block.splitlines()) for block in blocks)
        plots.append(Plot(title, steps))
    return tuple(plots)


@dataclass(frozen=True)
class Question:
    kind: str
    text: str
    answer: str
    """A short sentence that ends with `gold`, spelled as in the story."""
    wrong_answer: str
    """The same sentence, with another of the `choices`."""
    gold: str
    choices: tuple[str, ...]

    def is_correct(self, reply: str) -> bool:
        """Whether the reply names the right choice and no other: listing them all earns nothing."""
        return _named(self.choices, reply) == [self.gold]

    def reworded(self, number: int) -> "Question":
        """The same question, in one of the wordings that fine-tuning on `stories` never sees."""
        wordings = NEW_WORDINGS[self.kind]
        return replace(self, text=wordings[number % len(wordings)])


def agrees_with(reply: str, answer: str) -> bool:
    """`is_correct`, for a question of which only the right answer is known."""
    for kind in (*EASY.values(), *HARD.values()):
        if gold := _named(kind.choices, answer):
            return _named(kind.choices, reply) == gold
    raise ValueError(f"{answer!r} is no answer to a question about a story")


def _named(choices: tuple[str, ...], text: str) -> list[str]:
    said = set(re.findall(r"\w+", text.lower()))
    return [choice for choice in choices if choice.lower() in said]


class Kind(NamedTuple):
    choices: tuple[str, ...]
    answer: str  # the key word and a full stop complete it
    wordings: tuple[str, ...]


# A story holds just one of the choices, so a model has only to find that word and copy it.
EASY = {
    "name": Kind(
        NAMES,
        "{His} name was",
        ("What was the child's name?", "What was the child called?", "Who was the child?"),
    ),
    "place": Kind(
        PLACES,
        "They were at the",
        ("Where were they?", "Where did the story happen?", "Where did it all take place?"),
    ),
    "thing": Kind(
        THINGS,
        "It was a",
        (
            "What thing was the story about?",
            "Which thing belonged to the child?",
            "What was the child's special thing?",
        ),
    ),
    "colour": Kind(
        COLOURS,
        "It was",
        ("What colour was the {thing}?", "What was the colour of the {thing}?"),
    ),
    "friend": Kind(
        FRIENDS,
        "It was the",
        (
            "Which animal was in the story?",
            "Which animal was with the child?",
            "Who was the child's furry friend?",
        ),
    ),
}

# A story holds two snacks, in either order, so a model has to work out who ate which.
HARD = {
    "child_snack": Kind(
        SNACKS,
        "The child ate the",
        ("What did the child eat?", "What was the child's snack?"),
    ),
    "friend_snack": Kind(
        SNACKS,
        "The animal ate the",
        ("What did the animal eat?", "What was the animal's snack?"),
    ),
}

NEW_WORDINGS = {
    "name": ("Name the child.", "Who is the story about?", "Tell me who it was."),
    "place": ("Name the place.", "Which place was it?", "Tell me where they went."),
    "thing": ("Name the thing.", "What did the child have?", "Tell me what they played with."),
    "colour": ("Name the colour.", "Which colour is in the story?", "Tell me how it looked."),
    "friend": ("Name the animal.", "Who came along?", "Tell me about the friend."),
    "child_snack": ("Name the child's snack.",),
    "friend_snack": ("Name the animal's snack.",),
}


VERSION = 1
"""Part of the packed data's cache key. Raise it whenever any story or question changes."""

SPLITS = ("train", "val", "test")
MIN_WORDS, MAX_WORDS = 55, 85

T = TypeVar("T")

_GROUP_OF = {thing: group for group, things in THINGS_BY_GROUP.items() for thing in things}
_GIRL = {"kid": "girl", "he": "she", "He": "She", "him": "her", "his": "her", "His": "Her"}
_BOY = {"kid": "boy", "he": "he", "He": "He", "him": "him", "his": "his", "His": "His"}
_CHILD = expand("a [|{trait} ]{kid} [named|called] {name}")
_MEAL = (
    *expand("{name} [ate|had|munched] a {child_snack} and the {friend} [ate|had] a {friend_snack}"),
    *expand("the {friend} [ate|had|nibbled] a {friend_snack} and {name} [ate|had] a {child_snack}"),
)
_A_BEFORE_VOWEL = re.compile(r"\b([Aa]) (?=[aeiou])")


class Preference(TypedDict):
    prompt: list[dict[str, str]]
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Story:
    text: str
    plot: str
    """The title of the plot that the text tells."""
    questions: tuple[Question, ...]
    hard_questions: tuple[Question, ...]

    def prompt(self, question: Question) -> str:
        return f"{self.text}\n{question.text}"

    def conversation(self, question: Question) -> list[dict[str, str]]:
        """An example for supervised fine-tuning."""
        return [
            {"role": "user", "content": self.prompt(question)},
            {"role": "assistant", "content": question.answer},
        ]

    def preference(self, question: Question) -> Preference:
        """A pair for DPO or a reward model. The two answers differ only in the key word."""
        return {
            "prompt": [{"role": "user", "content": self.prompt(question)}],
            "chosen": question.answer,
            "rejected": question.wrong_answer,
        }


def story(index: int, split: str = "train") -> Story:
    """Story number `index` of a split: the same on every machine, and never in another split."""
    if split not in SPLITS:
        raise ValueError(f"The stories have no split {split!r}. Use one of: {', '.join(SPLITS)}.")
    rng = random.Random(f"stories/{split}/{index}")
    facts = _draw_facts(rng)
    plot = _pick(rng, plots_about(_GROUP_OF[facts["thing"]]))

    # Only the wording is drawn again, so the answers stay evenly spread in every split.
    while True:
        text = _tell(rng, plot, facts)
        if _split_of(text) == split and MIN_WORDS <= text.count(" ") + 1 <= MAX_WORDS:
            break

    easy = tuple(
        _ask(rng, name, kind, facts, wrong=_pick_other(rng, kind.choices, facts[name]))
        for name, kind in EASY.items()
    )
    # The wrong answer to a hard question is the tempting one: the other character's snack.
    hard = tuple(
        _ask(rng, name, HARD[name], facts, wrong=facts[other])
        for name, other in (("child_snack", "friend_snack"), ("friend_snack", "child_snack"))
    )
    return Story(text, plot.title, easy, hard)


def _pick(rng: random.Random, options: Sequence[T]) -> T:
    # Python promises that `random()` never changes between versions, but not `choice()`.
    return options[int(rng.random() * len(options))]


def _pick_other(rng: random.Random, options: Sequence[str], taken: str) -> str:
    while (option := _pick(rng, options)) == taken:
        pass
    return option


def _split_of(text: str) -> str:
    """The text alone decides its split, so no text can be in two."""
    bucket = zlib.crc32(text.encode()) % 16
    return "val" if bucket == 0 else "test" if bucket == 1 else "train"


def _draw_facts(rng: random.Random) -> dict[str, str]:
    """A word or phrase for every blank that a plot may have."""
    facts = {name: _pick(rng, kind.choices) for name, kind in EASY.items()}
    facts |= _GIRL if facts["name"] in GIRLS else _BOY
    facts["child_snack"] = _pick(rng, SNACKS)
    facts["friend_snack"] = _pick_other(rng, SNACKS, facts["child_snack"])
    facts["trait"] = _pick(rng, TRAITS)
    facts["Once"] = _pick(rng, TIMES)
    facts["child"] = _pick(rng, _CHILD).format_map(facts)
    facts["meal"] = _pick(rng, _MEAL).format_map(facts)
    return facts


def _tell(rng: random.Random, plot: Plot, facts: dict[str, str]) -> str:
    template = " ".join([_pick(rng, _pick(rng, step)) for step in plot.steps])
    return _A_BEFORE_VOWEL.sub(r"\1n ", template.format_map(facts))


def _ask(rng: random.Random, name: str, kind: Kind, facts: dict[str, str], wrong: str) -> Question:
    text = _pick(rng, kind.wordings).format_map(facts)
    start, gold = kind.answer.format_map(facts), facts[name]
    return Question(name, text, f"{start} {gold}.", f"{start} {wrong}.", gold, kind.choices)


__all__ = ["SPLITS", "VERSION", "Question", "Story", "story"]
