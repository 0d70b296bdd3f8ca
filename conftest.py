"""Lets a plain `pytest --nbmake notebooks` use this Python, and wait for lessons that train."""

import os
from contextlib import ExitStack

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("nbmake", default=False):
        return
    from companion.course.book.kernel import SECONDS_PER_CELL, own_kernel

    given = [*config.invocation_params.args, os.environ.get("PYTEST_ADDOPTS", "")]
    if not any("--nbmake-timeout" in str(argument) for argument in given):
        config.option.nbmake_timeout = SECONDS_PER_CELL
    if config.getoption("timeout", default=0) is None:  # a lesson's cells have their own limit
        config.option.timeout = 0
    stack = ExitStack()
    stack.enter_context(own_kernel())
    config.add_cleanup(stack.close)
