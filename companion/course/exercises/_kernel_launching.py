"""Launch a kernel: first where every address is checked, and only then in Triton itself."""

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from companion.course.comparing import same
from companion.course.exercise import Case, Property
from companion.course.exercises import _kernel_language as checked

Grid = tuple[int, ...]
# From a case's arguments: the grid, the kernel's arguments by name, and its constants by name.
Plan = Callable[..., tuple[Grid, dict[str, Any], dict[str, int]]]


def speaking(language: ModuleType, kernel: Any) -> Any:
    """A copy of the kernel's Python function, and of its helpers, whose `tl` is `language`."""
    function = getattr(kernel, "fn", kernel)  # where `triton.jit` keeps it
    if not isinstance(function, FunctionType):
        return function
    names = function.__globals__ | {"tl": language}
    if language is checked:  # as when compiled, a loop's counter is not a constant
        names["range"] = lambda *ends: map(checked.Block, range(*ends))
    for name in function.__code__.co_names:
        if name != function.__name__ and hasattr(names.get(name), "fn"):
            names[name] = speaking(language, names[name])
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


def launch_checked(
    kernel: Any, grid: Grid, arguments: Mapping[str, Any], constants: Mapping[str, int]
) -> None:
    """Run the programs one by one. Between them they must fill `out_ptr`, and change no input."""
    given: list[Any] = []
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            memory = x.detach().view(-1).numpy()
            given.append(checked.Pointer(name, memory, np.zeros(len(memory), bool)))
        else:
            given.append(checked.Block(x))
    function = speaking(checked, kernel)
    for place in itertools.product(*map(range, grid)):
        checked.running[:] = place
        with np.errstate(all="ignore"):
            function(*given, *constants.values())

    for pointer in (x for x in given if isinstance(x, checked.Pointer)):
        count, size = pointer.stored.sum(), len(pointer.stored)
        if count != (size if pointer.name == "out_ptr" else 0):
            raise ValueError(f"{count} of the {size} places of `{pointer.name}` were written")


def result_of(plan: Plan, kernel: Any, *args: Any) -> Tensor:
    grid, arguments, constants = plan(*args)
    launch_checked(kernel, grid, arguments, constants)
    return arguments["out_ptr"]


class Kernel(partial[None]):
    """One of the course's kernels. `kernel[grid](...)` launches it, in Triton if that is in use."""

    @cached_property
    def in_triton(self) -> Any:
        triton = importlib.import_module("triton")
        return triton.jit(speaking(triton.language, self.func))

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        def launch(*args: Any, **constants: int) -> None:
            if args[0].is_cuda or ("triton" in sys.modules and "TRITON_INTERPRET" in os.environ):
                self.in_triton[grid](*args, **constants)
            else:
                arguments = dict(zip(self.func.__code__.co_varnames, args, strict=False))
                launch_checked(partial(self.func, **constants), grid, arguments, {})

        return launch


def triton_agrees(plan: Plan, cases: Callable[[], Iterable[Case]]) -> Property:
    """A kernel that was made by the real `triton.jit` must give the same results in Triton."""

    def test(kernel: Any, _: Case) -> str | None:
        if not type(kernel).__module__.startswith("triton."):
            return None
        device = "cpu" if type(kernel).__module__.endswith("interpreter") else "cuda"
        for case in cases():
            expected = result_of(plan, kernel, *case.args.values())  # raises at a stray address
            grid, arguments, constants = plan(*case.args.values())
            moved = {k: x.to(device) if isinstance(x, Tensor) else x for k, x in arguments.items()}
            try:
                kernel[grid](*moved.values(), **constants)
            except Exception as error:
                reason = str(error.__cause__ or error).strip().rpartition("\n")[2]
                return f"Triton itself cannot run your kernel. It says: {reason}"
            # A GPU may round the inputs of a float32 product to three digits.
            if not same(moved["out_ptr"].cpu(), expected, 1e-2):
                return f"Triton itself gets another result from your kernel, on {case.about}."
        return None

    return test


def unwritten(x: Tensor) -> Tensor:
    return torch.full_like(x, torch.nan)


ERRORS = {
    r"a load with no mask": "A load with no mask reaches outside its tensor. Triton would read "
    "whatever lies there, or crash. If the block hangs over the end, give the load `mask=` and "
    "`other=0.0`. If it should not, the offsets are wrong.",
    r"a store with no mask": "A store with no mask reaches outside its tensor. Triton would "
    "overwrite whatever lies there, or crash. If the block hangs over the end, give the store "
    "`mask=`. If it should not, the offsets are wrong.",
    r"ValueError: 0 of the \d+ places of `out_ptr`": "Your kernel stores nothing. A kernel cannot "
    "return its result: write it to `out_ptr`, with `tl.store`.",
    r"places of `out_ptr` were written": "Part of the output is never written. Each program must "
    "store to its own places, so the store's offsets must depend on `tl.program_id`. If they do, "
    "look at its mask.",
    r"places of `\w+` were written": "Your kernel stores into one of its inputs. Store only to "
    "`out_ptr`.",
    r"constant power of two": "A block's size is fixed when the kernel is compiled, and is a power "
    "of two. Use `tl.arange(0, BLOCK)`, add to it to move it, and mask what hangs over.",
    r"pointer is used as a number|'Pointer'": "A pointer is only an address. Add offsets to it, "
    "and `tl.load` the numbers that are there.",
    r"for (\*\* or pow\(\)|@): 'Block'": "Write a square as `x * x`, a root as `tl.sqrt(x)`, and "
    "a matrix product as `tl.dot(a, b)`.",
    r"'Block' object has no attribute|_kernel_language' has no attribute|(not|of) Block": "This is "
    "not one of the words of Triton that the lesson lists, and the check knows only those. Inside "
    "a kernel there is no PyTorch: write `tl.sum(x, axis=0)`, `tl.sqrt(x)` and so on.",
    r"unexpected keyword argument '(dim|keepdim)'": "Triton says `axis` for PyTorch's `dim`, and "
    "`keep_dims` for `keepdim`.",
    r"only integer scalar arrays.*\n.*math\.": "`math` wants plain numbers, and this is a block. "
    "Use `tl.sqrt`, `tl.exp` and so on.",
    r"(truth value of an array|only integer scalar arrays).*\n.*\bmax\(": "For the larger of two "
    "blocks, place by place, use `tl.maximum`. `tl.max` takes one block and an axis.",
    r"truth value of an array": "`if`, `and` and `or` want one value, and this is a whole block. "
    "Use `tl.where`, `&` and `|`.",
    r"^AxisError": "This block has no such axis. One row has only axis 0, and a tile has 0 and 1.",
    r"takes no index": "A block cannot be sliced or indexed, except to add an axis, as in "
    "`x[:, None]`. Use a mask, or `tl.where`.",
    r"takes float32": "`tl.sqrt` and `tl.exp` want float32. Convert with `.to(tl.float32)`.",
    r"`tl.dot` got": "Both sides of `tl.dot` must have one dtype, and its result is float32. For "
    "the second product, convert the shares with `.to(v.dtype)`.",
    r"could not be broadcast|cannot be broadcast|shape mismatch": "These shapes do not broadcast. "
    "To give each row of a tile its own number, or its own mask, make a column: `x[:, None]`.",
}
