import inspect
from typing import get_type_hints

from tests.course.marks import right, wrong

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
CLASSES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}


def schema(hints, required, word=JSON_TYPES.get):
    properties = {name: {"type": word(kind)} for name, kind in hints.items()}
    return {"type": "object", "properties": properties, "required": required}


@right("parameters_of")
def from_the_hints(function):
    hints = get_type_hints(function)
    del hints["return"]
    return schema(hints, list(hints)[: len(hints) - len(function.__defaults__ or ())])


@right("parameters_of")
def one_at_a_time(function):
    result = {"required": [], "properties": {}, "type": "object"}
    for parameter in inspect.signature(function).parameters.values():
        result["properties"][parameter.name] = {"type": JSON_TYPES[parameter.annotation]}
        if parameter.default == inspect.Parameter.empty:
            result["required"].append(parameter.name)
    return result


@wrong("parameters_of", "You list `return`", "You require every argument")
def all_annotations(function):
    return schema(function.__annotations__, list(inspect.signature(function).parameters))


@wrong("parameters_of", "Python's names")
def class_names(function):
    hints = {n: p.annotation for n, p in inspect.signature(function).parameters.items()}
    return schema(hints, from_the_hints(function)["required"], lambda kind: kind.__name__)


@wrong("parameters_of", "and not `None`")
def none_for_no_default(function):
    parameters = inspect.signature(function).parameters.items()
    required = [name for name, p in parameters if p.default is None]
    return from_the_hints(function) | {"required": required}


@right("find_problem")
def with_sets(arguments, parameters):
    if not {*parameters["required"]} <= arguments.keys() <= parameters["properties"].keys():
        return "wrong names"
    kinds = {name: CLASSES[parameters["properties"][name]["type"]] for name in arguments}
    return next((name for name in arguments if type(arguments[name]) not in kinds[name]), None)


@right("find_problem")
def every_complaint(arguments, parameters):
    found = [f"give {name}" for name in parameters["required"] if name not in arguments]
    for name, value in arguments.items():
        allowed = CLASSES.get(parameters["properties"].get(name, {}).get("type"), ())
        found += [] if value.__class__ in allowed else [f"bad {name}"]
    return "; ".join(found) or None


@wrong("find_problem", "a `bool` is an `int`", "crashes your check")
def by_isinstance(arguments, parameters):
    if set(parameters["required"]) - set(arguments):
        return "missing"
    for name, value in arguments.items():
        if not isinstance(value, CLASSES[parameters["properties"][name]["type"]]):
            return "wrong type"


@wrong("find_problem", "never check the types")
def names_only(arguments, parameters):
    if not {*parameters["required"]} <= arguments.keys() <= parameters["properties"].keys():
        return "wrong names"


@wrong("find_problem", "an integer is a number", "Look for every required one")
def exact_types(arguments, parameters):
    for name, value in arguments.items():
        if parameters["properties"].get(name) != {"type": JSON_TYPES[type(value)]}:
            return f"bad {name}"


def said(role, content):
    return {"role": role, "content": content}


@right("loop")
def recursively(messages, reply, run, max_turns):
    if not max_turns:
        return messages
    text = reply(messages)
    if text[:1] != "@":
        return [*messages, said("assistant", text)]
    longer = [*messages, said("assistant", text), said("tool", run(text))]
    return recursively(longer, reply, run, max_turns - 1)


@right("loop")
def counting_down(messages, reply, run, max_turns):
    while max_turns and messages[-1]["role"] != "assistant":
        messages.append(said("assistant", reply(messages)))
        if messages[-1]["content"].startswith("@"):
            messages.append(said("tool", run(messages[-1]["content"])))
        max_turns -= 1
    return messages


@wrong("loop", "as long as the model keeps calling")
def patient(messages, reply, run, max_turns):
    while (text := reply(messages)).startswith("@"):
        messages = [*messages, said("assistant", text), said("tool", run(text))]
    return [*messages, said("assistant", text)]


@wrong("loop", "but not the call", "the user's voice")
def results_only(messages, reply, run, max_turns):
    for _ in range(max_turns):
        if not (text := reply(messages)).startswith("@"):
            return [*messages, said("assistant", text)]
        messages = [*messages, said("user", run(text))]
    return messages


@wrong("loop", "Let the model read it")
def strict(messages, reply, run, max_turns):
    for _ in range(max_turns):
        messages = counting_down(messages, reply, run, 1)
        if messages[-1]["content"].startswith("Error"):
            break
    return messages


@wrong("loop", "An empty reply")
def by_the_first_character(messages, reply, run, max_turns):
    for _ in range(max_turns):
        messages = [*messages, said("assistant", text := reply(messages))]
        if text[0] != "@":
            break
        messages.append(said("tool", run(text)))
    return messages


@wrong("find_problem", "`None` or a list")
def only_the_four_types(arguments, parameters):
    found = {name: JSON_TYPES[type(value)] for name, value in arguments.items()}
    return with_sets({name: arguments[name] for name in found}, parameters)


@wrong("find_problem", "optional argument as unknown")
def knows_only_the_required(arguments, parameters):
    ok = {"string": [str], "integer": [int], "number": [int, float], "boolean": [bool]}
    known = parameters["properties"]
    faults = [f"missing {n}" for n in parameters["required"] if n not in arguments]
    faults += [f"unknown {n}" for n in arguments if n not in parameters["required"]]
    faults += [
        f"bad type of {n}"
        for n, v in arguments.items()
        if n in known and type(v) not in ok[known[n]["type"]]
    ]
    return "; ".join(faults) or None


@wrong("find_problem", "only the first argument")
def returns_inside_the_loop(arguments, parameters):
    if set(parameters["required"]) - set(arguments):
        return "an argument is missing"
    for name, value in arguments.items():
        if name not in parameters["properties"]:
            return "unknown argument"
        if type(value) not in CLASSES[parameters["properties"][name]["type"]]:
            return "wrong type"
        return None
    return None
