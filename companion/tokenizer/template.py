"""Lay a conversation out as text with any model's chat template, and find its answers there.

No template gets special code. We render a few small conversations to learn how it behaves, and
check every result: all of the conversation's text must be in it, and only the answers marked.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from companion.errors import CompanionError, first_line
from companion.tokenizer.messages import (
    THINK_TAG,
    Message,
    as_context,
    is_trained,
    outline,
    sample_call,
    sample_tool,
    spelled_out,
    texts_of,
    without_tools,
)

# Turns for those small conversations. MARK is a word to look for in the result.
MARK = "markedtext"
QUESTION, ANSWER = {"role": "user", "content": "question"}, {"role": "assistant", "content": MARK}
CALL = {"role": "assistant", "content": "", "tool_calls": [sample_call(MARK)]}
WITH_TOOLS = {**QUESTION, "tools": [sample_tool("tool")]}
HIDER = "\ufdd2"  # never in real text. Put inside <think>, it stops a template finding the tag


class Layout(NamedTuple):
    """One row to train on."""

    text: str
    answers: list[tuple[int, int]]  # where each starts and ends


class Template:
    def __init__(self, source: str, variables: dict[str, str], control: Collection[str]) -> None:
        """`variables` holds `eos_token` and the like. `control` spells each control token."""
        self.source, self.variables = source, variables
        self.control = _any_of(control)
        self.jinja = _compiled(source)
        self._lost_from_outline = lru_cache(1024)(self._try_outline)

    def render(self, messages: Sequence[Message], prompting: bool = False) -> str:
        """The text that Transformers' `apply_chat_template` gives."""
        turns = [without_tools(message) for message in messages]
        for turn in turns:
            turn.pop("train", None)
            if "reasoning_content" in turn:  # templates know it by either name
                turn["thinking"] = turn["reasoning_content"]
        tools = messages[0].get("tools") if messages else None
        given = {"tools": tools, "documents": None, "add_generation_prompt": prompting}
        try:
            return self.jinja.render(messages=turns, **given, **self.variables)
        except CompanionError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            refuse(first_line(error))

    def prompt(self, messages: Sequence[Message]) -> Layout:
        """The conversation, up to where the model is to write."""
        messages = spelled_out(messages, self.lacks)
        text = self.render(messages, prompting=True)
        if lost := _misplaced([Layout(text, [])], as_context(messages)):
            refuse(lost)
        with suppress(CompanionError):  # a prompt needs no mask, so do without if need be
            return Layout(text, self._answers_in(text, messages) or [])
        return Layout(text, [])

    def rows(self, messages: Sequence[Message]) -> list[Layout]:
        """The whole conversation as one row or, where that would lose text, a row for each answer.

        Qwen3's template, for one, drops the reasoning of every answer but the last.
        """
        messages = spelled_out(messages, self.lacks)
        if not self._writes_text:
            refuse("it leaves a message's text out, as one made for pictures and text may")
        shape = json.dumps(outline(messages))
        for way in (self._whole, self._answer_by_answer):
            lost = self._lost_from_outline(way, shape)
            if not lost:
                rows = way(messages)
                lost = _misplaced(rows, messages)
                if not lost:
                    return rows
        refuse(lost)

    def _try_outline(self, way: Callable[[list[Message]], list[Layout]], shape: str) -> str:
        """What goes wrong when an `outline`, given as JSON, is laid out in this way."""
        messages = json.loads(shape)
        return _misplaced(way(messages), messages, all_distinct=True)

    def _whole(self, messages: list[Message]) -> list[Layout]:
        text = self.render(messages)
        answers = self._answers_in(text, messages)
        return [] if answers is None else [Layout(text, answers)]

    def _answers_in(self, text: str, messages: list[Message]) -> list[tuple[int, int]] | None:
        """Each answer's span. It starts where its prompt ends. None if a prompt is missing."""
        answers = []
        for i in _trained_turns(messages):
            prompt, so_far = self.render(messages[:i], True), self.render(messages[: i + 1])
            if not text.startswith(prompt):
                prompt = prompt.removesuffix(self._opening)
            context = prompt.removesuffix(self._opening)
            if not text.startswith(prompt) or not so_far.startswith(context):
                return None
            # A last answer may close with another token than the others do, so count the endings.
            count = len(self._ending.findall(so_far, len(prompt)))
            endings = self._ending.finditer(text, len(prompt))
            ends = [ending.end() for ending in islice(endings, count)]
            if len(ends) < count or not (ends or text.startswith(so_far)):
                return None
            answers.append((len(prompt), ends[-1] if ends else len(so_far)))
        return answers

    def _answer_by_answer(self, messages: list[Message]) -> list[Layout]:
        """A row for each answer, after the very prompt that the model would be given for it."""
        rows: list[Layout] = []
        for i in _trained_turns(messages):
            prompt = self.render(messages[:i], True)
            context = prompt.removesuffix(self._opening)
            answer = self._written(messages[:i], messages[i])
            if answer is None:  # as Mistral's, which drops the system text once there is an answer
                answer = self._written([QUESTION], messages[i])
            if answer is None or not self._shows([QUESTION, ANSWER], QUESTION["content"]):
                return []
            if answer.startswith("<think>") and self._opening.strip() == "<think>":
                answer = self._opening + answer.removeprefix("<think>").lstrip()
            text = context + answer
            start = len(prompt if text.startswith(prompt) else context)
            ends = [ending.end() for ending in self._ending.finditer(text, start)]
            # A row that continues the one before takes its place.
            earlier = rows.pop().answers if rows and text.startswith(rows[-1].text) else []
            rows.append(Layout(text, [*earlier, (start, ends[-1] if ends else len(text))]))
        return rows

    def _written(self, before: list[Message], answer: Message) -> str | None:
        """The text that the template adds for this answer. None if it also changes earlier text."""
        if not self._keeps_thinking:
            hidden = THINK_TAG.sub(lambda tag: f"<{HIDER}{tag[0][1:]}", answer["content"])
            answer = {**answer, "content": hidden}
        context = self.render(before, True).removesuffix(self._opening)
        text = self.render([*before, answer])
        return text[len(context) :].replace(HIDER, "") if text.startswith(context) else None

    @cached_property
    def lacks(self) -> list[str]:
        """The `EXTRAS` that the template ignores. They are written into a turn's text instead."""
        trials: dict[str, list[Message]] = {
            "reasoning_content": [QUESTION, ANSWER | {"content": "a", "reasoning_content": MARK}],
            "tool_calls": [WITH_TOOLS, CALL],
            "tools": [{**QUESTION, "tools": [sample_tool(MARK)]}],
        }
        return [extra for extra, messages in trials.items() if not self._shows(messages, MARK)]

    @cached_property
    def _writes_text(self) -> bool:
        return MARK in self.render([QUESTION, ANSWER])

    @cached_property
    def _keeps_thinking(self) -> bool:
        return self._shows([QUESTION, ANSWER | {"content": f"<think>{MARK}</think>a"}], MARK)

    @cached_property
    def _opening(self) -> str:
        """Text that ends a prompt but is not put before a finished answer: often `<think>`."""
        prompt = self.render([QUESTION], True)
        shared = commonprefix([prompt, self.render([QUESTION, ANSWER, QUESTION])])  # noqa: RUF071
        return prompt[len(re.sub(r"<[^<>\s]*\Z", "", shared)) :]  # never half of a tag

    @cached_property
    def end_of_turn(self) -> str | None:
        """The control token with which it closes an answer."""
        return next(iter(self._control_after([QUESTION, ANSWER])), None)

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        """Matches the tokens that close an answer or a call, and several in a row as one."""
        last, earlier = ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION])
        tokens = {*self._control_after(last)[:1], *self._control_after(earlier)[:1]}
        tokens |= {*self._control_after([WITH_TOOLS, CALL])[-1:], self.variables["eos_token"]}
        one = _any_of(tokens).pattern
        return re.compile(rf"(?:{one})(?:\s*(?:{one}))*")

    @cached_property
    def own_tokens(self) -> list[str]:
        """The control tokens that it writes."""
        system, result = {**QUESTION, "role": "system"}, {**QUESTION, "role": "tool"}
        trials: list[list[Message]] = [[QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]]
        trials += [[system, QUESTION], [WITH_TOOLS, CALL, result]]
        return sorted({t for turns in trials for t in self.control.findall(self._tried(turns))})

    def wrote(self, text: str) -> bool:
        """Whether a text looks like a conversation that this template has already laid out."""
        text = text.lstrip()
        if not self.end_of_turn or self.end_of_turn not in text:
            return False
        return text.startswith(self._beginnings)

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        """Its control tokens, and what it puts before a first question, such as `[INST]`."""
        before = self._tried([QUESTION]).partition(QUESTION["content"])[0]
        header = before.removeprefix(self.variables.get("bos_token", "")).strip()
        return (*self.own_tokens, header) if header else tuple(self.own_tokens)

    def _control_after(self, messages: Sequence[Message]) -> list[str]:
        """The control tokens that follow the last MARK."""
        _, mark, after = self._tried(messages).rpartition(MARK)
        return self.control.findall(after) if mark else []

    def _shows(self, messages: Sequence[Message], text: str) -> bool:
        return text in self._tried(messages)

    def _tried(self, messages: Sequence[Message]) -> str:
        try:
            return self.render(messages)
        except CompanionError:
            return ""


def _trained_turns(messages: Sequence[Message]) -> list[int]:
    return [i for i, message in enumerate(messages) if is_trained(message)]


def _misplaced(rows: list[Layout], messages: Sequence[Message], all_distinct: bool = False) -> str:
    """Say which text these rows lose or mark wrongly, or return "" if there is none."""
    if not rows:
        return "it rewrites earlier turns, so the answers cannot be told apart"
    everything = "\n".join(row.text for row in rows)
    answers = "\n".join(row.text[start:end] for row in rows for start, end in row.answers)
    trained = _trained_turns(messages)
    for turn, message in enumerate(messages[: trained[-1] + 1] if trained else messages):
        for what, text in texts_of(message):
            is_answer = turn in trained and what != "tools"
            place = answers if is_answer else everything
            is_there = text in place or json.dumps(text, ensure_ascii=False)[1:-1] in place
            if not is_there and (is_answer or message["role"] != "assistant"):
                return f"it leaves some text out: the {what} of turn {turn + 1}"
            if all_distinct and not is_answer and text in answers:
                return f"it puts the {what} of turn {turn + 1} inside an answer"
    return ""


def _compiled(source: str) -> jinja2.Template:
    """Compile in the environment that Transformers documents: a sandbox, as templates are code."""

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=str, **more)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = tojson
    functions = {
        "raise_exception": refuse,
        "strftime_now": lambda how: datetime.now().strftime(how),
    }
    try:
        return jinja.from_string(without_generation_tags(source), functions)
    except jinja2.TemplateError as error:
        refuse(f"it is not valid Jinja: {error}")


def without_generation_tags(source: str) -> str:
    """Make each `{% generation %}` block a plain one. Only Transformers knows that tag."""
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    return re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def refuse(reason: str) -> NoReturn:
    raise CompanionError(
        f"The model's chat template cannot take this conversation: {reason.rstrip('.')}."
    )
