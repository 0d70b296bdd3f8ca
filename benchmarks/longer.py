"""`tiny` for 300 steps and then on to 600, beside an unbroken run of 600.

python benchmarks/longer.py [KEY=VALUE ...]
"""

import sys
import tempfile
from pathlib import Path

from companion import launch


def val_loss(out: Path, steps: int, seed: int) -> float:
    settings = ["eval_every=300", "eval_batches=40", f"steps={steps}", f"seed={seed}"]
    return launch("tiny", *settings, *sys.argv[1:], out=out).wait().metrics()[-1]["val_loss"]


if __name__ == "__main__":
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            unbroken = val_loss(Path(folder, "unbroken"), 600, seed)
            half, longer = (val_loss(Path(folder, "longer"), steps, seed) for steps in (300, 600))
        print(
            f"Seed {seed}: {half:.4f} at 300 steps, {longer:.4f} continued, {unbroken:.4f} "
            f"unbroken ({longer / unbroken - 1:+.1%})"
        )
