"""Do the reward model, DPO and GRPO learn, on the synthetic stories?

python benchmarks/aligning.py [--seeds 0 1 2] [--recipes tiny-dpo ...] [--start MODEL]

Each built-in recipe starts from the course's fine-tuned model, and is judged on the 500 stories of
`stories:test`. The recipes were tuned on `stories:val`.
"""

import argparse
import tempfile
from pathlib import Path

from companion.files import read_records
from companion.launch.foreground import train_in_foreground
from companion.recipe import load_recipe
from companion.workflows.course_model import course_model

MEASURES = {"tiny-reward": "val_accuracy", "tiny-dpo": "val_accuracy", "tiny-grpo": "val_reward"}
AT_BOTH_ENDS = ["data.val=stories:test", "eval_batches=500", "eval_every=100000"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--recipes", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--start", type=Path)
    options = parser.parse_args()
    start = options.start or course_model(fine_tuned=True)
    for name in options.recipes:
        for seed in options.seeds:
            recipe = load_recipe(name, [f"init_from={start}", f"seed={seed}", *AT_BOTH_ENDS])
            with tempfile.TemporaryDirectory() as folder:
                train_in_foreground(recipe, folder, nproc=1)
                first, *_, last = read_records(Path(folder, "metrics.jsonl"))
            before, after = first[MEASURES[name]], last[MEASURES[name]]
            print(f"{name}, seed {seed}: {before:.1%} → {after:.1%}", flush=True)


if __name__ == "__main__":
    main()
