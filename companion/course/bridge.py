"""What makes a slider live: a widget with no view, which calls `draw` in the kernel.

A widget's view is saved with the notebook, and shows an error once its kernel is gone. So a slider
is always plain HTML, and sliders.js takes it over for as long as this widget answers.
"""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from companion.errors import require


def connect(shell: Any, slider_id: str, answer: Callable[[list[Any]], str]) -> None:
    """Send the page `answer(values)` whenever the controls of this slider change."""
    anywidget = require("anywidget", "notebook", "A slider")
    from IPython.display import display
    from traitlets import Unicode

    class Bridge(anywidget.AnyWidget):  # type: ignore[name-defined]
        _esm = Path(__file__).with_name("sliders.js").read_text(encoding="utf-8")
        slider = Unicode(slider_id).tag(sync=True)

    def receive(bridge: Bridge, message: dict[str, Any], buffers: Any) -> None:
        if "values" not in message:
            bridge.send({"ready": True})
            return
        # A message can come on another thread while a cell runs. This waits for the cell to end.
        shell.kernel.io_loop.add_callback(lambda: bridge.send({"html": answer(message["values"])}))

    bridge = Bridge()
    bridge.on_msg(receive)
    if "google.colab" in sys.modules:  # Colab loads a widget only into a cell that displays it
        display(bridge)


class Remembered:
    """The notebook's variables that `draw` reads, as they are now.

    Later cells may reuse their names. Lists, dicts and sets are copied, one level deep. Tensors and
    models are not, so a change made to one in place does show.
    """

    def __init__(self, draw: Callable[..., Any], notebook: dict[str, Any]) -> None:
        self.notebook = notebook
        self.gradients = torch.is_grad_enabled()
        self.values: dict[str, Any] = {}
        unread: list[Any] = [draw]
        while unread:
            for name in _names_in(unread.pop(), notebook):
                if name in notebook and name not in self.values:
                    value = notebook[name]
                    self.values[name] = copy(value) if type(value) in (list, dict, set) else value
                    unread.append(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put them back for a moment. Later cells get the random numbers that they would have."""
        old = {
            name: value
            for name, value in self.values.items()
            if not _is_new_version(self.notebook.get(name), value)
        }
        current = {name: self.notebook[name] for name in old if name in self.notebook}
        random_state = random.getstate()
        self.notebook.update(old)
        try:
            with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(self.gradients):
                yield
        finally:
            random.setstate(random_state)
            for name in old:
                self.notebook.pop(name, None)
            self.notebook.update(current)


def _is_new_version(new: Any, old: Any) -> bool:
    """A function with the same parameters is the reader's edit, which the picture should follow."""
    if not (inspect.isfunction(new) and inspect.isfunction(old)):
        return False
    return list(inspect.signature(new).parameters) == list(inspect.signature(old).parameters)


def _names_in(value: Any, notebook: dict[str, Any]) -> Iterator[str]:
    """The names used by one of the notebook's functions, or by the methods of a class or object."""
    kind = value if inspect.isclass(value) else type(value)
    methods = [method for parent in kind.__mro__ for method in vars(parent).values()]
    for function in filter(inspect.isfunction, [value, *methods]):
        function = inspect.unwrap(function)  # from a decorator, such as `torch.no_grad()`
        if getattr(function, "__globals__", None) is notebook:
            yield from _names_in_code(function.__code__)


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in_code(inner)
