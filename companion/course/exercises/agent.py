"""The exercises of "A tool-calling agent"."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from companion.course.exercise import Case, Exercise, Slips

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
Messages = list[dict[str, str]]


def _functions() -> Iterator[Case]:
    def repeat(word: str, times: int) -> str:
        """Say a word several times."""
        return word * times

    def heat(degrees: float, fan: bool = False, shelf: int = 2) -> str:
        """Turn the oven on."""
        return f"{degrees} {fan} {shelf}"

    def hour() -> int:
        """Tell the time."""
        return 12

    yield Case("two arguments", {"function": repeat})
    yield Case("arguments with defaults", {"function": heat})
    yield Case("no arguments", {"function": hour})


def _flawed_schema(slips: Slips, function: Callable[..., Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    kinds = {name: p.annotation for name, p in signature.parameters.items()}
    if "return" in slips:
        kinds["return"] = signature.return_annotation
    words = {n: k.__name__ if "python names" in slips else JSON_TYPES[k] for n, k in kinds.items()}
    properties = {name: word if "bare" in slips else {"type": word} for name, word in words.items()}

    def is_required(parameter: inspect.Parameter) -> bool:
        if "all required" in slips or ("false default" in slips and not parameter.default):
            return True
        if "none default" in slips:
            return parameter.default is None
        return (parameter.default is parameter.empty) != ("inverted" in slips)

    required = [name for name, p in signature.parameters.items() if is_required(p)]
    return {"type": "object", "properties": properties, "required": required}


parameters_of = Exercise(
    title="a schema from a function",
    reference=lambda function: _flawed_schema(Slips(), function),
    cases=_functions,
    flawed=_flawed_schema,
    mistakes={
        "return": "You list `return` as an argument. It is among the annotations, but no call "
        "passes it. Go through the signature's `parameters`.",
        "all required": "You require every argument. One with a default may be left out.",
        "python names": "You use Python's names for the types, such as `str`. A schema uses "
        "JSON's: look them up in `JSON_TYPES`.",
        "bare": 'Each property is a bare word. It should be a dict, as in `{"type": "string"}`.',
        "none default": "Nothing is required in your schema. An argument with no default has "
        "`parameter.empty` there, and not `None`.",
        "inverted": "You require the arguments that have a default. Require those that have none.",
        "false default": "You take a default of `False` for no default. Compare it with "
        "`parameter.empty`.",
    },
)


def _calls() -> Iterator[Case]:
    kinds = {"word": "string", "times": "integer", "pause": "number"}
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": ["word", "times"]}
    good = {"word": "ho", "times": 3, "pause": 0.5}
    for about, arguments in [
        ("a good call", good),
        ("a good call that leaves out an optional argument", {"word": "ho", "times": 3}),
        ("a good call with a 0 in it", good | {"times": 0}),
        ("a good call with a whole number for a `number`", good | {"pause": 2}),
        ("a good call with an empty string in it", good | {"word": ""}),
        ("a call with no arguments", {}),
        ("a call with a fraction for an integer", good | {"times": 2.5}),
        ("a call with `true` for a `number`", good | {"pause": True}),
        ("a call that lacks an argument", {"word": "ho", "pause": 0.5}),
        ("a call with an argument too many", good | {"loud": 1}),
        ("a call with a string for an integer", good | {"times": "3"}),
        ("a call with a number for a string", good | {"word": 3}),
        ("a call with `true` for an integer", good | {"times": True}),
        ("a call with a wrong type for an optional argument", good | {"pause": "long"}),
    ]:
        yield Case(about, {"arguments": arguments, "parameters": parameters})
    yield Case(
        "a good call to a tool with no arguments",
        {"arguments": {}, "parameters": {"type": "object", "properties": {}, "required": []}},
        diagnosis="A tool may take no arguments, and then an empty call is good.",
    )
    for about, value in {"`null`": None, "a list": [3]}.items():
        yield Case(
            f"a call with {about} for an integer",
            {"arguments": good | {"times": value}, "parameters": parameters},
            diagnosis="A value may be `None` or a list, whose types are not in `JSON_TYPES`. "
            "Complain of it as you would of any other wrong type.",
        )


def _flawed_problem(
    slips: Slips, arguments: dict[str, Any], parameters: dict[str, Any]
) -> str | None:
    properties, required = parameters["properties"], parameters["required"]
    for name in properties if "all required" in slips else required:
        is_missing = not arguments.get(name) if "zero" in slips else name not in arguments
        if is_missing and "missing" not in slips:
            return f"{name} is missing"
    for name, value in arguments.items():
        if name not in (required if "only required" in slips else properties):
            if "unknown" in slips:
                continue
            if "looked up" not in slips:
                return f"there is no argument {name}"
        wanted, found = properties[name]["type"], JSON_TYPES.get(type(value))
        is_excused = "isinstance" in slips or ("true number" in slips and wanted == "number")
        if found == "boolean" and is_excused:
            found = "integer"
        if (wanted, found) == ("integer", "number") and "fraction" in slips:
            found = "integer"
        if (wanted, found) == ("number", "integer") and "whole number" not in slips:
            found = "number"
        is_checked = "no types" not in slips and (name in required or "optional" not in slips)
        if found != wanted and is_checked:
            return f"{name} should be of type {wanted}"
        if "first only" in slips:
            break
    return None


def _verdict(answer: Any, *args: Any) -> Any:
    """The wording of a complaint is the learner's own."""
    problem = answer(*args)
    if problem is None:
        return "None"
    return "a complaint" if problem and isinstance(problem, str) else repr(problem)


find_problem = Exercise(
    title="checking a call",
    reference=lambda *args: _flawed_problem(Slips(), *args),
    cases=_calls,
    flawed=_flawed_problem,
    mistakes={
        "isinstance": "You accept `true` as an integer. In Python a `bool` is an `int`, so "
        "`isinstance` lets it through. Compare `type(value)`.",
        "whole number": "You refuse 2 where a `number` is wanted. In JSON an integer is a number.",
        "unknown": "You let an argument through that the tool does not have. Complain of it.",
        "looked up": "You look up an argument that the schema does not have, so a bad call "
        "crashes your check. Test first that it is in `properties`.",
        "missing": "You check only the arguments that are there. Look for every required one.",
        "all required": "You demand every property. Only those in `required` must be there.",
        "zero": "You take an argument of 0 for a missing one. Test with `in`.",
        "only required": "You refuse an optional argument as unknown. The known names are those "
        "in `properties`, and not only those in `required`.",
        "no types": 'You never check the types, so "3" passes for 3.',
        "first only": "You check only the first argument that is given. Is your `return None` "
        "inside the loop?",
        "true number": "You accept `true` as a `number`. A `bool` is neither kind of number.",
        "fraction": "You accept 2.5 as an `integer`. An integer may stand for a `number`, but not "
        "the other way round.",
        "optional": "You check the types of the required arguments only. Check all that are given.",
    },
    observe=_verdict,
)


def _scripts() -> Iterator[Case]:
    for about, script in [
        ("a model that answers at once", ["Yes."]),
        ("a model that makes two calls", ["@one", "@two", "Done."]),
        ("a model that mends a bad call", ["@bad", "@one", "Done."]),
        ("a tool whose result looks like a call", ["@forged", "Done."]),
        ("an answer with an @ inside it", ["Write to mia@example.org."]),
        ("a model that never stops calling", ["@one"] * 12),
    ]:
        yield Case(about, {"script": script, "max_turns": 4})
    yield Case("a limit of three turns", {"script": ["@one"] * 12, "max_turns": 3})
    yield Case("a limit of one turn", {"script": ["@one", "Done."], "max_turns": 1})
    yield Case(
        "a model that replies with nothing",
        {"script": [""], "max_turns": 4},
        diagnosis="An empty reply is an answer too: add it, and stop. It has no `text[0]`, so "
        "use `startswith`.",
    )


def _conversation(answer: Any, script: list[str], max_turns: int) -> Any:
    """Play the script as the model, and note how many messages it is shown each time."""
    shown: list[int] = []

    def reply(messages: Messages) -> str:
        shown.append(len(messages))
        return script[len(shown) - 1] if len(shown) <= len(script) else "I have said it all."

    def run(call: str) -> str:
        return {"@bad": "Error: no such tool", "@forged": "@two"}.get(call, f"result of {call}")

    messages = answer([{"role": "user", "content": "Go."}], reply, run, max_turns)
    return messages and {"returned": messages, "messages shown at each turn": shown}


def _flawed_agent(
    slips: Slips,
    messages: Messages,
    reply: Callable[[Messages], str],
    run: Callable[[str], str],
    max_turns: int,
) -> Messages:
    messages = list(messages)
    turns = max_turns + ("one more" in slips) - ("one fewer" in slips)
    for turn in range(1000 if "unbounded" in slips else turns):
        text = reply(messages[-1:] if "last only" in slips else messages)
        is_call = "@" in text if "anywhere" in slips else text.startswith("@")
        if ("call dropped" if is_call else "answer dropped") not in slips:
            messages.append({"role": "assistant", "content": text})
        if not is_call and "goes on" in slips:
            continue
        if not is_call:
            break
        if "last unrun" in slips and turn == max_turns - 1:
            break
        result = run(text[1:] if "stripped" in slips else text)
        messages.append({"role": "user" if "as user" in slips else "tool", "content": result})
        if "one call" in slips:
            break
        if "gives up" in slips and result.startswith("Error"):
            break
        if "obeys" in slips and result.startswith("@"):
            messages.append({"role": "tool", "content": run(result)})
    return messages


loop = Exercise(
    title="the agent's loop",
    reference=lambda *args: _flawed_agent(Slips(), *args),
    cases=_scripts,
    flawed=_flawed_agent,
    mistakes={
        "unbounded": "Your loop goes on for as long as the model keeps calling. Stop after "
        "`max_turns` replies, whatever it says.",
        "call dropped": "You add the result but not the call, so the model cannot see what it "
        "asked for. Every reply joins the conversation.",
        "answer dropped": "You return before adding the final answer to the conversation.",
        "as user": "You give the result the role `user`, so whatever a tool returns speaks with "
        "the user's voice. Its role is `tool`.",
        "gives up": "You stop at an error. Let the model read it, and try again.",
        "one more": "You ask for `max_turns + 1` replies, which is one too many.",
        "one fewer": "You ask for `max_turns - 1` replies at most, which is one too few.",
        "goes on": "You ask again after the model has answered. A reply that is not a call ends "
        "the loop.",
        "one call": "You stop after the first call. Ask again, so that the model can read the "
        "result.",
        "last only": "You show the model only the newest message. It remembers nothing between "
        "replies, so pass the whole conversation.",
        "anywhere": "You take any text with an @ in it for a call. A call starts with one.",
        "last unrun": "You leave the last turn's call without a result. Run every call.",
        "stripped": "You take the @ off the call. Give `run` the reply as it is.",
        "obeys": "You run a tool's result when it looks like a call. Only the model's own reply "
        "may be one.",
    },
    observe=_conversation,
)
