"""The two corpora that need no network."""

import sys
from collections.abc import Iterator
from zlib import crc32

from companion.data import python_docs, stories
from companion.data.parsing import Check
from companion.data.records import Conversation, Preference, Record, Text, as_text
from companion.errors import CompanionError, did_you_mean

STORY_COUNTS = {"train": 20_000, "val": 500, "test": 500}


class Stories:
    """Synthetic stories. For fine-tuning, each comes as a conversation about that story.

    In the form `pairs`, it comes with one question, a right answer and a wrong one. In the form
    `prompts`, it comes with one question, in any wording, and the answer.
    """

    def __init__(self, split: str, form: str | None = None) -> None:
        if split not in STORY_COUNTS:
            raise CompanionError(f"stories has no `{split}`. {did_you_mean(split, STORY_COUNTS)}")
        self.split, self.form = split, form
        self.size = STORY_COUNTS[split] * 380  # roughly

    def fingerprint(self) -> str:
        return f"stories {stories.VERSION} {self.split} {STORY_COUNTS[self.split]}"

    def records(self, chat: bool, check: Check | None = None) -> Iterator[Record]:
        for index in range(STORY_COUNTS[self.split]):
            story = stories.story(index, self.split)
            question = story.questions[index % len(story.questions)]
            if not chat:
                yield Text(story.text, as_conversation=as_text(_interview(story, index)).text)
            elif self.form == "pairs":
                *prompt, right = story.conversation(question)
                yield Preference([*prompt], [right], [right | {"content": question.wrong_answer}])
            elif self.form == "prompts":
                yield [*story.conversation(question.reworded(index // len(story.questions)))]
            else:
                yield _interview(story, index)


def _interview(story: stories.Story, index: int) -> Conversation:
    """The story with one question, and then the others as follow-ups, in a shuffled order."""
    first, *others = sorted(story.questions, key=lambda q: crc32(f"{index} {q.kind}".encode()))
    turns: Conversation = [*story.conversation(first)]
    for question in others:
        turns.append({"role": "user", "content": question.text})
        turns.append({"role": "assistant", "content": question.answer})
    return turns


class PythonDocs:
    size = 2_000_000  # roughly

    def fingerprint(self) -> str:
        return f"python-docs {sys.version}"

    def records(self, chat: bool, check: Check | None = None) -> Iterator[Record]:
        return map(Text, python_docs.documents())
