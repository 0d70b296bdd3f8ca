"""Run under torchrun: many `companion train` commands in one pair of processes, which saves
importing PyTorch and DeepSpeed for each. The argument is a JSON file that lists the commands."""

import json
import os
import sys
from pathlib import Path

import torch

from companion.cli import main
from companion.processes import clean_exit
from companion.train import rank
from companion.train.backends.ddp import leave_group
from companion.train.deepspeed_config import import_deepspeed


@clean_exit()
def run():
    # DeepSpeed refuses float16 on a CPU that would be slow at it. A small model can afford that.
    import_deepspeed(torch.device("cpu")).get_accelerator().is_fp16_supported = lambda: True
    rank.leave_group = lambda backend: backend.sum(0)  # keep the group for the next run
    for number, arguments in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        sys.argv[1:] = arguments
        try:
            main()
        except SystemExit as ended:
            if ended.code:
                raise
    leave_group()


if __name__ == "__main__":
    run()
