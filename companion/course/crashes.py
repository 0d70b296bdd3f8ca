"""An exception in the learner's code, shown at their own line with the shapes involved."""

import gc
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from companion.course.axes import tensor_block
from companion.course.markup import Html, paragraph, stack
from companion.course.source import code_line, is_learners, statement_at

Shape = tuple[int, ...]

# Each pattern is searched for in "ExceptionType: message", a newline, and the learner's line.
EXPLANATIONS = {
    r"^TooSlow": "Your code does not finish. Look for a loop with a path through it on which "
    "nothing moves forward.",
    r"before Module.__init__": "Call `super().__init__()` before you store anything on `self`.",
    r'missing the required "forward"': "Your module has no method called `forward`. Check its "
    "spelling and its indentation.",
    r"view size is not compatible": "`view` needs numbers that lie in order in memory, and after "
    "a transpose they do not. Use `reshape`.",
    r"is invalid for input of size": "A reshape keeps every number, so the new sizes must multiply "
    "to the same total as the old ones.",
    r"cannot be multiplied|batch2 tensor|size mismatch, got": "A matrix product needs the last "
    "axis on the left to match the second-last on the right. Here they differ.",
    r"must match the size of tensor|match the broadcast shape|expanded size": "These shapes do "
    "not broadcast. Lined up from the right, each pair of sizes must be equal, or one must be 1. "
    "If one tensor came from a sum, mean or max, it may need `keepdim=True`.",
    r"Dimension out of range": "You ask for an axis that this tensor does not have.",
    r"t\(\) expects a tensor with <= 2": "`.t()` is for plain matrices. To swap the last two "
    "axes, use `.transpose(-2, -1)`.",
    r"must be Tensor, not (int|float)": "This torch function wants a tensor and got a plain "
    "number. For plain numbers use `math`, as in `math.sqrt(n)`.",
    r"only supports boolean masks|boolean tensor|only implemented on integer and Boolean": "A mask "
    "must hold True and False, and this one holds numbers. Make it with `dtype=torch.bool`.",
    r"operator, with (a|two) bool tensor": "To turn a mask of True and False over, use `~mask`.",
    r"softmax\(\) (received an invalid|missing)": "Tell `softmax` which axis, with `dim=`.",
    r"torch.return_types": "Given an axis, `max`, `sort` and `topk` return the values together "
    "with their indices. Take `.values` or `.indices`.",
    r"Boolean value of Tensor with more|only one element tensors|converted to Scalar": "A whole "
    "tensor is used where Python needs one value. Use tensor operations, such as `torch.where`.",
    r"same dtype|expected scalar type|can't be cast to": "Two tensors here have different dtypes.",
    r"inplace operation|in-place operation": "You overwrite a tensor that the backward pass needs. "
    "Make a new one: `x = x + y` in place of `x += y`, and no methods that end in `_`.",
    r"numpy\(\) on Tensor that requires grad": "NumPy cannot carry gradients. Stay in torch.",
    r"^TypeError.*(positional argument|keyword argument)": "A function is called with arguments "
    "that it does not take. If it is yours, give it the same `def` line as the stub.",
    r"^(NameError|UnboundLocalError)": "This name has no value yet. Check its spelling, and that "
    "the cell which defines it has run.",
    r"'NoneType'": "Something here is None. Is a `return` missing, or did you keep the result of a "
    "method that works in place?",
    r"values to unpack": "The number of names on the left differs from the number of values on "
    "the right.",
    r"^IndexError.*out of (range|bounds)": "An index runs past the end. Check the last step of "
    "your loop, and the shortest input.",
    r"^KeyError": "You look up a key that is not in the dictionary yet.",
    r"unhashable type": "A list cannot be a dictionary's key. Use a tuple.",
}
# Errors that are the learner's, though none of their lines was running.
AFTER_RETURNING = r"^TooSlow|^TypeError.*argument|\"forward\"|Module.__init__|in-?place operation"


class TooSlow(BaseException):
    """Not an `Exception`, so that the learner's own `except` cannot swallow it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Stop the learner's code at its next line, once it has had this much processor time."""
    deadline = time.thread_time() + seconds

    def watch(frame: FrameType, event: str, arg: Any) -> Any:
        if not is_learners(frame.f_code.co_filename):
            return None
        if time.thread_time() > deadline:
            raise TooSlow(f"still running after {seconds:g} seconds")
        return watch

    before, collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # in a large process one collection can take longer than the limit
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)
        if collecting:
            gc.enable()


class Operations(TorchFunctionMode):
    """Watches torch. An error leaves with the shapes that went into the failing operation."""

    def __init__(self, on_result: Callable[[str, list[Shape], Tensor], None] | None = None) -> None:
        super().__init__()
        self.on_result = on_result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        flat = [x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg])]
        shapes = [tuple(x.shape) for x in flat if isinstance(x, Tensor)]
        try:
            result = func(*args, **kwargs or {})
        except Exception as error:
            vars(error)["operation"] = name, shapes
            raise
        if self.on_result and isinstance(result, Tensor):
            self.on_result(name, shapes, result)
        return result


@dataclass(frozen=True)
class Crash:
    error: str  # "ExceptionType: message"
    function: str = ""
    line: int = 0
    code: str = ""
    variables: tuple[tuple[str, Shape], ...] = ()
    operation: str = ""
    operands: tuple[Shape, ...] = ()
    full_name: str = ""  # of the function, with its class
    depth: int = 0  # how many of the learner's functions were running

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        message = f"{type(error).__name__}: {error}".strip().partition("\n")[0].rstrip(":")
        frames = traceback.walk_tb(error.__traceback__)
        theirs = [(f, line) for f, line in frames if is_learners(f.f_code.co_filename)]
        if not theirs:
            return cls(message)
        frame, line = theirs[-1]
        line, code = statement_at(frame.f_code.co_filename, line)
        values = {name: frame.f_locals.get(name) for name in re.findall(r"(?<![\w.])\w+", code)}
        variables = tuple((n, tuple(x.shape)) for n, x in values.items() if isinstance(x, Tensor))
        operation, operands = vars(error).get("operation", ("", []))
        where = (frame.f_code.co_name, line, code, variables, operation, tuple(operands))
        return cls(message, *where, frame.f_code.co_qualname, len(theirs))

    @property
    def is_stub(self) -> bool:
        """Torch raises NotImplementedError too, so look at who raised it."""
        return self.error == "NotImplementedError" or (
            self.error.startswith("NotImplementedError") and "raise " in self.code
        )

    def explain(self, patterns: Mapping[str, str] = EXPLANATIONS) -> str | None:
        text = f"{self.error}\n{self.code}"
        return next((words for key, words in patterns.items() if re.search(key, text)), None)

    def explain_in_general(self) -> str:
        """What such an exception usually means. Most mean that only in the learner's own line."""
        if self.function or re.search(AFTER_RETURNING, self.error):
            return self.explain() or "Your code raises an exception."
        return "Your code ran to its end, but what it returned or left behind could not be used."

    def draw(self, sizes: Mapping[str, int]) -> Html:
        pieces = []
        if self.function:
            pieces.append(paragraph(f"It stopped here, in `{self.function}`:", "llama-quiet"))
            pieces.append(code_line(self.line, self.code))
        blocks = [tensor_block(name, shape, sizes) for name, shape in self.variables]
        blocks += [
            tensor_block(f"input {number} of {self.operation}", shape, sizes)
            for number, shape in enumerate(self.operands[:4], start=1)
            if shape not in dict(self.variables).values()
        ]
        if blocks:
            pieces.append(stack(blocks, "llama-row llama-p"))
        return stack([*pieces, paragraph(self.error, "llama-code")])
