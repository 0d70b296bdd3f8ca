"""The part of `triton.language` that the kernel lesson teaches, with every address checked.

In Triton, a load outside a tensor reads other memory, or ends the process. So a check runs the
learner's kernel with this module as its `tl`, where such a load is only an exception.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

float16, float32 = np.dtype("float16"), np.dtype("float32")
tensor = Any  # a block or a pointer, in an annotation
running: list[int] = []  # the present program's place in the grid


class constexpr(int):
    """Triton knows this annotation by its name."""


class Block:
    """Numbers on the chip. It has few methods, so that PyTorch's do not pass for Triton's."""

    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values)
        if self.values.dtype == np.float64:
            self.values = self.values.astype(float32)
        self.dtype, self.shape = self.values.dtype, self.values.shape

    @property
    def T(self) -> "Block":
        return Block(self.values.T)

    def to(self, dtype: np.dtype[Any]) -> "Block":
        return Block(self.values.astype(dtype))

    def __getitem__(self, index: Any) -> "Block":
        parts = index if isinstance(index, tuple) else [index]
        if any(part is not None and repr(part) != repr(slice(None)) for part in parts):
            raise TypeError("a block takes no index but `:` and `None`")
        return Block(self.values[index])

    def __neg__(self) -> "Block":
        return Block(-self.values)

    def __invert__(self) -> "Block":
        return Block(~self.values)

    def __index__(self) -> int:
        return operator.index(self.values)

    def __bool__(self) -> bool:
        return bool(self.values)


def _raw(x: Any) -> Any:
    if isinstance(x, Pointer):
        raise TypeError("a pointer is used as a number")
    return x.values if isinstance(x, Block) else x


def _apply(function: Callable[..., Any], a: Any, b: Any) -> Block:
    """As in Triton, the wider float wins, and a quotient is always float32."""
    floats = [x.dtype for x in (a, b) if isinstance(x, Block) and x.dtype.kind == "f"]
    a, b = _raw(a), _raw(b)
    if floats:
        dtype = float32 if function is operator.truediv else np.result_type(*floats)
        a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    return Block(function(a, b))


def _give_operator(name: str) -> None:
    function = getattr(operator, f"__{name}__")

    def forward(a: Block, b: Any) -> Any:
        return b + a if name == "add" and isinstance(b, Pointer) else _apply(function, a, b)

    setattr(Block, f"__{name}__", forward)
    setattr(Block, f"__r{name}__", lambda b, a: _apply(function, a, b))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or"):
    _give_operator(_name)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _give_operator(_name)


@dataclass
class Pointer:
    """Places in the flat memory of one tensor."""

    name: str
    memory: np.ndarray[Any, Any]
    stored: np.ndarray[Any, Any]  # which of its places have been written
    places: Any = 0

    def __add__(self, offsets: Any) -> "Pointer":
        return replace(self, places=self.places + _raw(offsets))

    __radd__ = __add__

    @property
    def dtype(self) -> SimpleNamespace:
        return SimpleNamespace(element_ty=self.memory.dtype)


def _reach(verb: str, pointer: Pointer, mask: Any) -> tuple[Any, Any]:
    """The places and the mask in one shape, if all that the mask lets through is in the tensor."""
    places, allowed = np.broadcast_arrays(pointer.places, True if mask is None else _raw(mask))
    outside = allowed & ((places < 0) | (places >= len(pointer.memory)))
    if outside.any():
        raise IndexError(
            f"a {verb} {'with no' if mask is None else 'with a'} mask reaches place "
            f"{places[outside].max()} of `{pointer.name}`, which has {len(pointer.memory)} numbers"
        )
    return places, allowed


def load(pointer: Pointer, mask: Any = None, other: Any = np.nan) -> tensor:
    """Without `other`, Triton promises nothing for a masked place. NaN shows if one is used."""
    places, allowed = _reach("load", pointer, mask)
    found = np.where(allowed, pointer.memory[places * allowed], _raw(other))
    return Block(found.astype(pointer.memory.dtype))


def store(pointer: Pointer, value: Any, mask: Any = None) -> None:
    places, allowed = _reach("store", pointer, mask)
    pointer.memory[places[allowed]] = np.broadcast_to(_raw(value), places.shape)[allowed]
    pointer.stored[places[allowed]] = True


def program_id(axis: int) -> tensor:
    return Block([*running, 0, 0][axis])


def _sizes(shape: Sequence[Any]) -> Sequence[int]:
    if any(isinstance(size, Block) or size & (size - 1) for size in shape):
        raise ValueError("a block's size must be a constant power of two")
    return shape


def arange(start: int, end: int) -> tensor:
    _sizes([end - start])
    return Block(np.arange(start, end))


def full(shape: Sequence[int], value: Any, dtype: np.dtype[Any]) -> tensor:
    return Block(np.full(_sizes(shape), _raw(value), dtype))


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> tensor:
    return full(shape, 0, dtype)


def sum(x: Block, axis: int | None = None, keep_dims: bool = False) -> tensor:
    return Block(_raw(x).sum(axis, keepdims=keep_dims))


def max(x: Block, axis: int | None = None, keep_dims: bool = False) -> tensor:
    return Block(_raw(x).max(axis, keepdims=keep_dims))


def maximum(x: Any, y: Any) -> tensor:
    return _apply(np.maximum, x, y)


def minimum(x: Any, y: Any) -> tensor:
    return _apply(np.minimum, x, y)


def where(condition: Block, x: Any, y: Any) -> tensor:
    return _apply(lambda a, b: np.where(_raw(condition), a, b), x, y)


def _in_float32(function: Callable[..., Any]) -> Callable[[Any], tensor]:
    def apply(x: Any) -> Block:
        x = Block(_raw(x))
        if x.dtype != float32:
            raise TypeError(f"this function takes float32, and got {x.dtype}")
        return Block(function(x.values))

    return apply


exp, exp2, sqrt = _in_float32(np.exp), _in_float32(np.exp2), _in_float32(np.sqrt)
rsqrt = _in_float32(lambda x: 1 / np.sqrt(x))


def dot(a: Block, b: Block, acc: Any = 0) -> tensor:
    if a.dtype != b.dtype:
        raise TypeError(f"`tl.dot` got {a.dtype} and {b.dtype}")
    return Block(_raw(a).astype(float32) @ _raw(b).astype(float32) + _raw(acc))


def trans(x: Block) -> tensor:
    return x.T


def cdiv(x: Any, y: Any) -> tensor:
    return (x + y - 1) // y
