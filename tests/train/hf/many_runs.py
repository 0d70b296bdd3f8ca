"""Run under torchrun: many runs in one pair of processes, which saves importing the libraries
for each. The argument is a JSON file of commands. The last is run with `use_cpu` forgotten."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch.distributed as dist
from transformers.integrations import unset_hf_deepspeed_config

from companion.cli import main
from companion.processes import clean_exit
from companion.train.hf import trainer
from tests.train.hf.models import rewind


@clean_exit()
def run():
    dist.destroy_process_group = lambda: None  # keep it for the next run
    commands, arguments = json.loads(Path(sys.argv[1]).read_text()), trainer.OneDeviceArguments
    for number, command in enumerate(commands):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        unbroken, _, again = command[-1].partition("@")
        if again and dist.get_rank() == 0:
            rewind(shutil.copytree(unbroken, command[-1]), int(again))
        if command is commands[-1]:
            trainer.OneDeviceArguments = lambda **given: arguments(**given | {"use_cpu": False})
        sys.argv[1:] = command
        try:
            main()
        except SystemExit as ended:
            if ended.code:
                raise
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # what a `Trainer` leaves behind
        unset_hf_deepspeed_config()


if __name__ == "__main__":
    run()
