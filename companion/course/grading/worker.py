"""What a notebook's own process does: it runs the steps, and reports on each through a pipe."""

import ast
import codeop
import gc
import json
import linecache
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from companion.course import checking
from companion.course.grading.slicing import Step
from companion.course.mine.progress import FOLDER_VARIABLE
from companion.course.parts import replaced
from companion.errors import CompanionError, first_line
from companion.processes import die_with

LONGEST_DIAGNOSIS = 4000  # characters. An exception's message can be any length


def run_steps(
    steps: dict[int, Step],
    skipped: set[int],
    folder: Path,
    scratch: Path,
    work: Path,
    pipe: Any,
    marker: int,
) -> None:
    """`folder` holds the notebook, `work` its my_llama.py, and `marker` is the waiting process."""

    def tell(kind: str, value: Any = None) -> None:
        pipe.send_bytes(json.dumps([kind, value]).encode())

    def tell_result(card: Any, metadata: dict[str, Any]) -> None:
        found = metadata[checking.RESULT_KEY]
        tell("result", found | {"diagnosis": found["diagnosis"][:LONGEST_DIAGNOSIS]})

    _keep_apart(marker)
    _move_in(steps, folder, scratch, work)
    variables = _notebook_variables()
    compiler = codeop.Compile()  # remembers `from __future__ import ...`, as a notebook does
    for number, step in steps.items():
        tell("step", number)
        name, node = f"<cell {step.cell}>", step.statement.node
        linecache.cache[name] = (0, None, step.source.splitlines(keepends=True), name)
        if number not in skipped:
            try:
                with replaced(checking, "publish", tell_result):
                    exec(compiler(ast.Module([node], []), name, "exec"), variables)  # type: ignore[arg-type]
                continue
            except BaseException as error:  # `exit()` too
                tell(
                    "error", f"raised {type(error).__name__}: {first_line(error)[:300]}".rstrip(".")
                )
        _go_on_with_ours(step, variables)
    tell("done")


def _keep_apart(marker: int) -> None:
    """From the terminal, and from the other notebooks. Standard input is already empty."""
    gc.freeze()  # or the first collection would copy all that the fork shares
    if sys.platform != "win32":
        os.setsid()  # so that whatever it starts can be ended with it
    die_with(marker)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8", errors="replace")
    torch.set_num_threads(1)


def _move_in(steps: dict[int, Step], folder: Path, scratch: Path, work: Path) -> None:
    """Work in `scratch`, with copies of the neighbouring files that the cells name."""
    code = "\n".join({step.source for step in steps.values()})
    with suppress(OSError):  # a cell that needs the file will say that it is missing
        for file in folder.iterdir():
            if file.name in code and file.is_file():
                shutil.copyfile(file, scratch / file.name)
    os.chdir(scratch)
    sys.path[:0] = [str(scratch), str(folder)]
    sys.dont_write_bytecode = True
    os.environ.update({FOLDER_VARIABLE: str(work), "IPYTHONDIR": str(scratch), "MPLBACKEND": "agg"})


def _notebook_variables() -> dict[str, Any]:
    main = sys.modules["__main__"] = ModuleType("__main__")

    def get_ipython() -> InteractiveShell:  # only a magic calls this, and few are ever needed
        return InteractiveShell.instance(user_module=main)

    vars(main).update(get_ipython=get_ipython, display=display)
    return vars(main)


def _go_on_with_ours(step: Step, variables: dict[str, Any]) -> None:
    """After `attend = check(...)` has failed to run, later answers still need an `attend`."""
    node, checks = step.statement.node, step.statement.checks
    if checks and isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        with suppress(CompanionError):  # there is no such exercise
            variables[node.targets[0].id] = checking.check(checks[0], None)
