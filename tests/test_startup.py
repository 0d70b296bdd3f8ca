"""How a process starts, and that it exits with 0 once its work is done."""

import os
import subprocess
import sys

import pytest

from companion.course.book.lesson import setup_source
from companion.launch.torchrun import local_environment
from companion.processes import SPINS
from tests.helpers import COMPANION, planted

# By chance, one of gloo's threads can still want the GIL as Python exits. Here one always does.
BUSY_THREAD = """
import gc, threading, time
from concurrent.futures import ThreadPoolExecutor
import torch
import torch.distributed as dist
from companion.processes import clean_exit

def stay_busy(_):
    busy.set()
    while True:
        time.sleep(0)  # lets go of the GIL, and asks for it again

with clean_exit():
    store, busy = dist.HashStore(), threading.Event()
    ranks = list(ThreadPoolExecutor(2).map(lambda r: dist.ProcessGroupGloo(store, r, 2), (0, 1)))
    ranks[0].allreduce([torch.ones(1)]).get_future().then(stay_busy)
    ranks[1].allreduce([torch.ones(1)]).wait()
    busy.wait()
    ranks.append(ranks)  # with the next line, the groups are never freed, as under DeepSpeed
    gc.freeze()
"""
FATAL_TIDYING = """
import os
class Trap:
    def __del__(self, abort=os.abort):
        abort()
trap = Trap()
"""


def test_a_busy_thread_of_gloos_does_not_abort_a_finished_rank():
    command = [sys.executable, "-c", BUSY_THREAD]
    done = subprocess.run(command, env=local_environment(2), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_command_leaves_before_python_takes_itself_apart(tmp_path):
    trapped = {"env": os.environ | planted(tmp_path, FATAL_TIDYING), "capture_output": True}
    assert subprocess.run([sys.executable, "-c", ""], cwd=tmp_path, **trapped).returncode != 0
    assert subprocess.run([*COMPANION, "--help"], **trapped).returncode == 0


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("pass", 0, ""),
        ("sys.exit()", 0, ""),
        ("sys.exit(130)", 130, ""),
        ("sys.exit('It is wrong.')", 1, "It is wrong."),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_the_status_the_output_and_the_exit_handlers_are_kept(ending, status, said):
    program = (
        "import atexit, sys\nfrom companion.processes import clean_exit\n"
        f"with clean_exit():\n    atexit.register(print, 'tidied', end='')\n    {ending}"
    )
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, "-c", program], env=buffered, capture_output=True)
    assert (done.returncode, done.stdout) == (status, b"tidied")
    assert said in done.stderr.decode()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds use GNU's OpenMP")
@pytest.mark.parametrize(
    ("given", "spins"), [({}, SPINS), ({"OMP_WAIT_POLICY": "passive"}, 0)], ids=["ours", "theirs"]
)
def test_pytorchs_threads_spin_briefly_after_a_lessons_first_cell(given, spins):
    plain = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    done = subprocess.run(
        [sys.executable, "-c", f"{setup_source('')}\nimport torch"],
        env=plain | given | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
