"""An Ollama Modelfile. Ollama's templates are written in Go's language, and a model's in Jinja.

We do not translate one into the other. We give the model's template a conversation in which
every message is one marker character, and see what it writes around each.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from companion.console import warn
from companion.errors import CompanionError
from companion.inference.sampling import Sampling, own_settings
from companion.tokenizer import Message, Tokenizer

MARK = "\ufdd0"  # Unicode sets it aside, so no template holds it
MOST_CONTEXT = 8192  # Ollama sets the memory for all of it aside


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int) -> str:
    lines = [f'FROM "./{gguf_name}"']
    try:
        lines.append(f'TEMPLATE """{_template(tokenizer)}"""')
    except CompanionError:
        warn(
            "the chat template is more than a header and an ending for each turn, so the "
            "Modelfile has no TEMPLATE. Ollama recognises some. If it does not, write one."
        )
    stops = [tokenizer.decode([token]) for token in tokenizer.stop_ids]
    own = own_settings(Sampling(), tokenizer)
    stops += own.stop or []
    if own.repetition_penalty != 1:
        lines.append(f"PARAMETER repeat_penalty {own.repetition_penalty}")
    lines += [f'PARAMETER stop "{s}"' for s in stops if s and s.isprintable() and '"' not in s]
    lines.append(f"PARAMETER num_ctx {min(context, MOST_CONTEXT)}")
    return "\n".join(lines) + "\n"


def _template(tokenizer: Tokenizer) -> str:
    """The chat template in Go's language. It raises if the turns are not all laid out alike."""
    bos = tokenizer.decode(tokenizer.prefix_ids)  # Ollama adds this itself

    def render(*roles: str, prompting: bool = False) -> str:
        messages: Sequence[Message] = [{"role": role, "content": MARK} for role in roles]
        return tokenizer._chat.template.render(messages, prompting).removeprefix(bos)

    system = render("system")
    user = _added(system, render("system", "user"))
    assistant = _added(render("user"), render("user", "assistant"))
    opening = render("user").removesuffix(user)  # a default system message, or nothing
    prompt = _added(render("user"), render("user", prompting=True))
    twice = render("user", "assistant", "user", "assistant", "user", prompting=True)
    if twice != opening + (user + assistant) * 2 + user + prompt:
        raise CompanionError("A turn's layout depends on its place.")

    turns = {"user": _around(user, ".Content"), "assistant": _around(assistant, ".Content")}
    with suppress(CompanionError):  # many templates have no such role
        tool = _added(render("user", "assistant"), render("user", "assistant", "tool"))
        turns["tool"] = _around(tool, ".Content")
    parts = ["{{ if .System }}", _around(system, ".System"), "{{ else }}", _text(opening)]
    parts += ["{{ end }}", "{{ range .Messages }}"]
    for role, turn in turns.items():
        parts += ['{{ if eq .Role "' + role + '" }}', turn, "{{ end }}"]
    parts += ["{{ end }}", _text(prompt)]
    # An action that starts with a dash drops the line break before it.
    return "\n".join(part.replace("{{", "{{-", 1) for part in parts if part)


def _added(before: str, after: str) -> str:
    if not after.startswith(before):
        raise CompanionError("A new turn changes the earlier ones.")
    return after.removeprefix(before)


def _around(turn: str, field: str) -> str:
    if turn.count(MARK) != 1:
        raise CompanionError("A turn does not hold its message once.")
    header, ending = turn.split(MARK)
    return _text(header) + "{{ " + field + " }}" + _text(ending)


def _text(text: str) -> str:
    """The text as a Go string, so that no brace or quote in it can end the template."""
    inside = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return '{{ "' + inside + '" }}' if text else ""
