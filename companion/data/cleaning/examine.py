"""Every step that needs only one record. This is the work that is shared between the cores."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix

from companion.data.cleaning import arabic, rules
from companion.data.cleaning.letters import census
from companion.data.cleaning.readability import Score, readability
from companion.data.cleaning.repair import repair
from companion.data.cleaning.settings import Settings
from companion.data.cleaning.sketch import Sketch, sketches
from companion.data.records import (
    Conversation,
    Preference,
    Record,
    Text,
    as_conversation,
    as_text,
    canonical,
)

ARABIC_STEPS = {
    "normalize-arabic": arabic.normalize,
    "remove-diacritics": arabic.remove_diacritics,
    "stem": arabic.stem,
}
EXCERPT = 60  # characters


@dataclass
class Verdict:
    changes: dict[str, tuple[str, str]] = field(default_factory=dict)  # a step's before and after
    fault: tuple[str, str] | None = None  # the rule that removes the record, and its reason
    score: Score | None = None
    line: str = ""  # what to write, if it is no duplicate
    digest: bytes = b""
    sketches: list[Sketch] = field(default_factory=list)


def examine(records: list[Record], settings: Settings) -> list[Verdict]:
    steps = settings.steps
    return [_examine(record, settings, steps) for record in records]


def _examine(record: Record, settings: Settings, steps: list[str]) -> Verdict:
    verdict = Verdict()
    if "repair" in steps:
        record = _change(record, "repair", repair, verdict)

    text = as_text(record).text
    kinds = census(text)
    verdict.score = readability(text, kinds)  # while the vowel marks are still there
    reasons = _reasons(record, text, kinds, verdict.score, settings)
    verdict.fault = next(((s, why) for s in steps if (why := reasons.get(s))), None)
    if verdict.fault:
        return verdict

    for step, change in ARABIC_STEPS.items():
        if step in steps:
            record = _change(record, step, change, verdict)
    row = canonical(record)
    verdict.line = json.dumps(row, ensure_ascii=False)
    verdict.digest = hashlib.blake2b(verdict.line.encode(), digest_size=16).digest()
    if settings.scores and (score := verdict.score):
        verdict.line = json.dumps(row | {score.formula: round(score.value, 1)}, ensure_ascii=False)
    if "near" in steps:
        verdict.sketches = sketches(record)
    return verdict


def _reasons(
    record: Record, text: str, kinds: Counter[str], score: Score | None, settings: Settings
) -> dict[str, str | None]:
    """An answer may quote its question, and a pair's rejected half is meant to be bad."""
    is_chat, written = not isinstance(record, Text), [text]
    if not isinstance(record, Text):
        written = [t["content"] for t in as_conversation(record) if t["role"] == "assistant"]
    return {
        "length": rules.length(kinds.total(), settings, is_chat),
        "symbols": rules.symbols(text, kinds, settings, is_chat),
        "repetition": rules.repetition(written, settings),
        "script": rules.script(kinds, settings, is_chat),
        "readability": rules.readability(score, settings),
    }


def _change(record: Record, step: str, change: Callable[[str], str], verdict: Verdict) -> Record:
    """Change every text in a record, and note the first place that differs."""

    def text(before: str) -> str:
        if (after := change(before)) != before and step not in verdict.changes:
            start = max(0, len(commonprefix([before, after])) - EXCERPT // 3)  # noqa: RUF071
            verdict.changes[step] = (before[start:][:EXCERPT], after[start:][:EXCERPT])
        return after

    def turns(conversation: Conversation) -> Conversation:
        written = ("content", "reasoning_content")
        return [{**t, **{key: text(t[key]) for key in written if key in t}} for t in conversation]

    if isinstance(record, Text):
        return Text(text(record.text))
    if isinstance(record, Preference):
        return Preference(turns(record.prompt), turns(record.chosen), turns(record.rejected))
    return turns(record)
