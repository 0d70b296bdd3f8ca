"""What torchrun starts for each rank: `python -m companion.train RUN DEVICES PARENT_PID`."""

import os
import sys

from companion.run import RunFolder
from companion.startup import clean_exit, import_torch
from companion.train.lifeline import die_with, stop_on_signals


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
