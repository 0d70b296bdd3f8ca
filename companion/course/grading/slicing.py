"""Find the statements of a notebook that its checks need, by following names back from them.

A lesson also trains models and draws figures, and no answer reads those. Where it is unclear
whether a statement changes something that an answer reads, the statement is kept.
"""

import ast
import builtins
import dis
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
# Statements that may define any name, or decide what an import finds.
ALWAYS = re.compile(
    r"from \S+ import \*|from __future__ |exec\(|sys\.path\b|globals\(\)\.update\("
    r"|get_ipython\(\)\.run_\w+_magic\(('run'|'writefile', '(-a )?\w+\.py')"
)
SETTING = re.compile(r"[\w.]+\.(manual_seed|seed|set_\w+)\(")  # as in `torch.manual_seed(0)`
IN_PLACE = re.compile(r"append|extend|insert|add|update|setdefault|pop\w*|remove|\w*[^_]_")
ONLY_SHOW = {"print", "display", "course", "plt", "ax", "axes"}


@dataclass
class Statement:
    """A statement at the left margin of a cell, and what it does with the notebook's names."""

    node: ast.stmt
    checks: list[str]  # the exercises that it checks
    binds: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    reads_later: set[str] = field(default_factory=set)  # in its functions, when they are called
    changes: set[str] = field(default_factory=set)  # as `x[0] = 1` changes x
    may_change: set[str] = field(default_factory=set)  # as `x.sort()` and `fill(x)` may
    calls: set[str] = field(default_factory=set)
    inside: dict[str, str] = field(default_factory=dict)  # after `row = x[0]`, row is inside x
    always: bool = False


@dataclass
class Step:
    """A statement in its place in one notebook."""

    cell: int  # counts the notebook's cells from 1
    source: str  # of the whole cell
    statement: Statement
    only_draws: bool
    reads_from: set[int] = field(default_factory=set)  # the steps that made what it names
    needs: set[int] = field(default_factory=set)  # those, and all that they need in turn


def needed(steps: list[Step]) -> dict[int, Step]:
    """The steps that the checks need, with the checks themselves, by their places in the list."""
    makers: dict[str, set[int]] = defaultdict(set)  # the steps that gave each name its value
    read_later: list[set[str]] = []  # for each step, by the functions that its results may hold
    functions: dict[str, Statement] = {}
    fixed: set[str] = set()  # modules, functions and numbers, which no call changes
    inside: dict[str, str] = {}
    always: set[int] = set()
    wanted: set[int] = set()

    for number, step in enumerate(steps):
        statement = step.statement
        later, seen, names = set(statement.reads_later), set(), set(statement.reads)
        while names:
            name = names.pop()
            seen.add(name)
            for maker in makers[name]:
                step.needs |= {maker} | steps[maker].needs
                later |= read_later[maker]
                names |= read_later[maker] - seen
        read_later.append(later)
        step.reads_from = {maker for name in statement.reads for maker in makers[name]}
        if statement.always:
            always |= {number} | step.needs
        if statement.checks:
            step.needs |= always
            wanted |= {number} | step.needs

        inside = {name: whole for name, whole in inside.items() if name not in statement.binds}
        inside |= {name: inside.get(whole, whole) for name, whole in statement.inside.items()}
        if not step.only_draws:
            changed = _changed_by(statement, functions, fixed)
            changed |= {inside[name] for name in changed if name in inside} - fixed - {""}
            for name in changed:
                if makers[name] or not hasattr(builtins, name):
                    makers[name].add(number)
        is_certain = isinstance(statement.node, (ast.Assign, *DEFINITIONS, *IMPORTS))
        is_fixed = _makes_fixed_things(statement, fixed)
        for name in statement.binds:
            # A loop or an `if` may leave the name as it was.
            makers[name] = {number} if is_certain else makers[name] | {number}
            functions.pop(name, None)
        fixed = fixed | statement.binds if is_fixed else fixed - statement.binds
        if isinstance(statement.node, DEFINITIONS):
            functions[statement.node.name] = statement
    return {number: steps[number] for number in sorted(wanted)}


def _changed_by(statement: Statement, functions: dict[str, Statement], fixed: set[str]) -> set[str]:
    """What it changes, by itself or through the notebook's functions that it calls."""
    if isinstance(statement.node, DEFINITIONS):  # only its decorators run now
        called = {_root(decorator) for decorator in statement.node.decorator_list}
        changed = called - fixed
    else:
        called = set(statement.calls)
        changed = statement.changes | (statement.may_change - fixed)
    uncalled = dict(functions)
    while called:
        function = uncalled.pop(called.pop(), None)
        if function:
            changed |= function.changes | (function.may_change - fixed)
            called |= function.calls
    return changed


def _makes_fixed_things(statement: Statement, fixed: set[str]) -> bool:
    node = statement.node
    if not isinstance(node, ast.Assign):
        inner = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        return isinstance(node, DEFINITIONS) or all(type(n.ctx) is ast.Load for n in inner)
    if statement.checks or isinstance(node.value, ast.Lambda) or calls_of(node, "my_llama"):
        return True
    makes_an_object = (ast.Call, ast.List, ast.Dict, ast.Set, ast.comprehension)
    is_plain = not any(isinstance(part, makes_an_object) for part in ast.walk(node.value))
    return is_plain and statement.reads <= fixed


def read_statement(node: ast.stmt) -> Statement:
    """Python's compiler knows which names are the notebook's, and which are a function's own."""
    found = Statement(node, checks=[] if isinstance(node, DEFINITIONS) else _checked_in(node))
    code = compile(ast.Module([node], []), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    for is_inner, instruction in _instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            found.reads.add(instruction.argval)
            if is_inner:
                found.reads_later.add(instruction.argval)
        elif instruction.opname in ("STORE_NAME", "STORE_GLOBAL") and not is_inner:
            found.binds.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL":
            found.changes.add(instruction.argval)

    parts = list(ast.walk(node))
    if found.reads & {"globals", "vars", "eval"}:  # as in `globals().get("RMSNorm")`
        texts = [part.value for part in parts if isinstance(part, ast.Constant)]
        named = {word for text in texts if text not in found.checks for word in _words(text)}
        found.reads |= named
        found.reads_later |= named if isinstance(node, DEFINITIONS) else set()
    for part in parts:
        _note_changes(part, found)
    if isinstance(node, ast.Expr | ast.ImportFrom | ast.Assign | ast.AugAssign):
        text = ast.unparse(node)
        found.always = bool(ALWAYS.match(text))
        if SETTING.match(text):
            found.changes.add(text.partition(".")[0])
    return found


def _note_changes(part: ast.AST, found: Statement) -> None:
    match part:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            found.changes |= {_root(part)} & found.reads
        case ast.Expr(ast.Call(ast.Name("setattr"), [owner, *_])):
            found.changes |= {_root(owner)} & found.reads
        # A call whose result is thrown away is there for what it changes.
        case ast.Expr(ast.Call() as call) if _root(call) not in ONLY_SHOW:
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            given += [] if isinstance(call.func, ast.Name) else [call.func]
            found.may_change |= {_root(each) for each in given} & found.reads
        case ast.Call(ast.Attribute(owner, method)) if IN_PLACE.fullmatch(method):
            found.may_change |= {_root(owner)} & found.reads
        case ast.Assign([ast.Name(name)], ast.Name() | ast.Attribute() | ast.Subscript() as whole):
            if name in found.binds:
                found.inside[name] = _root(whole)
        case ast.For(ast.Name(name), whole) if name in found.binds:
            found.inside[name] = _root(whole)
        case ast.Call(ast.Name(name)):
            found.calls |= {name} & found.reads


def _instructions(code: CodeType, is_inner: bool = False) -> Iterator[tuple[bool, dis.Instruction]]:
    for instruction in dis.get_instructions(code):
        yield is_inner, instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant, True)


def _words(value: object) -> list[str]:
    return re.findall(r"\w+", value) if isinstance(value, str) else []


def _root(node: ast.AST) -> str:
    """The name that an expression starts from: `model` in `model.layers[0].eval()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def calls_of(node: ast.AST, name: str) -> list[list[ast.expr]]:
    """The arguments of each call of `name(...)` or `something.name(...)`."""
    return [
        [*call.args, *(keyword.value for keyword in call.keywords)]
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
        and name in (getattr(call.func, "id", ""), getattr(call.func, "attr", ""))
    ]


def _checked_in(node: ast.stmt) -> list[str]:
    arguments = [argument for call in calls_of(node, "check") for argument in call]
    texts = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
    return [text for text in texts if re.fullmatch(r"[a-z]\w*\.\w+", text)]
