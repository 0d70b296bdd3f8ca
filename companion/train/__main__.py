"""What torchrun starts for each rank: `python -m companion.train RUN DEVICES PARENT_PID`."""

import os
import sys

from companion.processes import clean_exit, die_with, import_torch, stop_on_signals
from companion.run import RunFolder


def main(folder: str, devices: str, parent: str) -> None:
    run = RunFolder(folder)
    die_with(int(parent))
    stop_on_signals(run)

    import_torch()  # slow, so it comes after the watch has begun
    import torch

    from companion.train.rank import run_rank

    run_rank(run, [torch.device(name) for name in devices.split(",")], int(os.environ["RANK"]))


if __name__ == "__main__":
    with clean_exit():
        main(*sys.argv[1:])
