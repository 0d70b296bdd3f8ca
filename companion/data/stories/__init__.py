"""The embedded corpus `stories`: short synthetic children's stories, with questions about them.

    tale = story(7, "val")
    question = tale.questions[0]
    tale.prompt(question)                   # what a model reads
    question.is_correct(question.answer)    # True; works on any reply

A story is one of the plots in `plots/`, with a wording drawn for each step and its blanks filled
from the lists below. We know what went into each blank, so a program can mark an answer.
"""

import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any, NamedTuple, TypeVar

VERSION = 1  # part of the packed data's cache key: raise it when any story or question changes
SPLITS = ("train", "val", "test")
MIN_WORDS, MAX_WORDS = 55, 85
T = TypeVar("T")

# Names, places, things, colours, friends and snacks are the answers to questions. No word is in two
# of these lists, and none may appear in a plot's own text.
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
GIRL = {"kid": "girl", "he": "she", "He": "She", "him": "her", "his": "her", "His": "Her"}
BOY = {"kid": "boy", "he": "he", "He": "He", "him": "him", "his": "his", "His": "His"}
CHILD = "a [|{trait} ]{kid} [named|called] {name}"
MEALS = (
    "{name} [ate|had|munched] a {child_snack} and the {friend} [ate|had] a {friend_snack}",
    "the {friend} [ate|had|nibbled] a {friend_snack} and {name} [ate|had] a {child_snack}",
)


class Kind(NamedTuple):
    """A kind of question."""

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

# Fine-tuning on `stories` never sees these.
NEW_WORDINGS = {
    "name": ("Name the child.", "Who is the story about?", "Tell me who it was."),
    "place": ("Name the place.", "Which place was it?", "Tell me where they went."),
    "thing": ("Name the thing.", "What did the child have?", "Tell me what they played with."),
    "colour": ("Name the colour.", "Which colour is in the story?", "Tell me how it looked."),
    "friend": ("Name the animal.", "Who came along?", "Tell me about the friend."),
    "child_snack": ("Name the child's snack.",),
    "friend_snack": ("Name the animal's snack.",),
}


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

    def preference(self, question: Question) -> dict[str, Any]:
        """A pair for DPO or a reward model. The two answers differ only in the key word."""
        return {
            "prompt": [{"role": "user", "content": self.prompt(question)}],
            "chosen": question.answer,
            "rejected": question.wrong_answer,
        }


class Plot(NamedTuple):
    title: str
    steps: list[list[tuple[str, ...]]]  # for each step its lines, and for each line its wordings


def story(index: int, split: str = "train") -> Story:
    """Story number `index` of a split: the same on every machine, and never in another split."""
    if split not in SPLITS:
        raise ValueError(f"The stories have no split {split!r}. Use one of: {', '.join(SPLITS)}.")
    rng = random.Random(f"stories/{split}/{index}")
    facts = _draw_facts(rng)
    group = next(group for group, things in THINGS_BY_GROUP.items() if facts["thing"] in things)
    plot = _pick(rng, plots_about(group))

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
    option = taken
    while option == taken:
        option = _pick(rng, options)
    return option


def _split_of(text: str) -> str:
    """The text alone decides its split, so no text can be in two."""
    bucket = zlib.crc32(text.encode()) % 16
    return {0: "val", 1: "test"}.get(bucket, "train")


def _draw_facts(rng: random.Random) -> dict[str, str]:
    """A word or phrase for every blank that a plot may have."""
    facts = {name: _pick(rng, kind.choices) for name, kind in EASY.items()}
    facts |= GIRL if facts["name"] in GIRLS else BOY
    facts["child_snack"] = _pick(rng, SNACKS)
    facts["friend_snack"] = _pick_other(rng, SNACKS, facts["child_snack"])
    facts["trait"] = _pick(rng, TRAITS)
    facts["Once"] = _pick(rng, TIMES)
    facts["child"] = _pick(rng, expand(CHILD)).format_map(facts)
    facts["meal"] = _pick(rng, expand(MEALS[0]) + expand(MEALS[1])).format_map(facts)
    return facts


def _tell(rng: random.Random, plot: Plot, facts: dict[str, str]) -> str:
    template = " ".join([_pick(rng, _pick(rng, step)) for step in plot.steps])
    return re.sub(r"\b([Aa]) (?=[aeiou])", r"\1n ", template.format_map(facts))


def _ask(rng: random.Random, name: str, kind: Kind, facts: dict[str, str], wrong: str) -> Question:
    text = _pick(rng, kind.wordings).format_map(facts)
    start, gold = kind.answer.format_map(facts), facts[name]
    return Question(name, text, f"{start} {gold}.", f"{start} {wrong}.", gold, kind.choices)


@cache
def plots_about(group: str) -> list[Plot]:
    """Read the plots for one group of things, such as "toys". In its file, `# ` starts a title.

    Each block of lines is a step, and each line is [a|one] way to [tell|word] it. Any line must
    make sense after any line of the block before. Write "a" before a {blank}: it may become "an".
    """
    source = files("companion.data.stories") / "plots" / f"{group}.txt"
    plots = []
    for section in source.read_text(encoding="ascii").split("# ")[1:]:
        title, *blocks = section.strip().split("\n\n")
        steps = [[expand(line) for line in block.splitlines()] for block in blocks]
        plots.append(Plot(title, steps))
    return plots


@cache
def expand(line: str) -> tuple[str, ...]:
    """Turn "a [big|small] step" into ("a big step", "a small step")."""
    options = (piece.split("|") for piece in re.split(r"[\[\]]", line))
    return tuple("".join(pieces) for pieces in product(*options))


def agrees_with(reply: str, answer: str) -> bool:
    """`is_correct`, for a question of which only the right answer is known."""
    for kind in (*EASY.values(), *HARD.values()):
        if gold := _named(kind.choices, answer):
            return _named(kind.choices, reply) == gold
    raise ValueError(f"{answer!r} is no answer to a question about a story")


def _named(choices: tuple[str, ...], text: str) -> list[str]:
    said = set(re.findall(r"\w+", text.lower()))
    return [choice for choice in choices if choice.lower() in said]
