"""`call`: a function in new processes, and each way that it can end."""

import os
import signal
import sys

import psutil
import pytest

from companion.launch.torchrun import killed_rank
from companion.processes import call, is_alive
from tests.helpers import wait_until

FUNCTIONS = """
import os, signal, subprocess, sys, time
from companion.errors import CompanionError

def echo(value):
    print("this is no result")
    return {"value": value, "rank": os.environ["RANK"], "given": os.environ["GIVEN"]}

def end(statement):
    if os.environ["RANK"] == "0":
        time.sleep(3600)
    yield "got", "this far"
    exec(statement)

def start_a_helper(hang):
    yield "helper", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"]).pid
    if hang:
        time.sleep(3600)
"""


@pytest.fixture(autouse=True)
def _functions(tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_each_rank_gets_the_arguments_and_gives_its_results():
    value = {"text": "龘" * 100_000, "numbers": [1, 2.5, None]}  # too long for a command line
    outcome = call("functions:echo", value, ranks=2, variables={"GIVEN": "yes"})
    assert not outcome.failure
    assert outcome.results_by_rank == [{"value": value, "rank": r, "given": "yes"} for r in "01"]
    assert outcome.results == outcome.results_by_rank[0]


@pytest.mark.parametrize(
    ("statement", "failure", "signal"),
    [
        ("raise ValueError('one\\ntwo')", "ValueError: one", ""),
        ("raise CompanionError('A cause. A cure.')", "A cause. A cure.", ""),
        ("print('an error'); os._exit(9)", 'the process ended with status 9 after "an error"', ""),
        pytest.param(
            "os.kill(os.getpid(), signal.SIGKILL)",
            "the process was ended by SIGKILL",
            "SIGKILL",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL"),
        ),
    ],
)
def test_the_rank_that_fails_is_blamed_and_the_other_is_ended(statement, failure, signal):
    outcome = call("functions:end", statement, ranks=2)
    assert (outcome.rank, outcome.failure, outcome.signal) == (1, failure, signal)
    assert (outcome.results, outcome.hung) == ({"got": "this far"}, False)


@pytest.mark.parametrize("hang", [False, True])
def test_what_the_function_started_ends_with_it(hang):
    seconds = 0.2 if hang else 600
    outcome = call("functions:start_a_helper", hang, seconds=seconds, seconds_to_start=600)
    assert (outcome.hung, outcome.failure) == (hang, "no answer in 0.2 s" if hang else "")
    wait_until(lambda: not is_alive(outcome.results["helper"]))


def test_a_killed_rank_is_named_though_torchrun_blames_a_survivor():
    """On a busy machine both have ended by the time that torchrun looks."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

    codes = {0: 1, 1: -signal.SIGTERM, 2: -signal.SIGABRT}
    failures = {rank: ProcessFailure(rank, 7, code, "") for rank, code in codes.items()}
    output = f"failed (exitcode: 1) local_rank: 0\n{ChildFailedError('train', failures)}"
    assert killed_rank(output, survivors=[0]) == (2, signal.SIGABRT)
    assert killed_rank(output, survivors=None) is None
