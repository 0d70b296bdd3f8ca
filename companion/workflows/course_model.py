"""The course's own small model, for lessons that need a trained one and may have no network."""

import io
from contextlib import redirect_stdout
from pathlib import Path

from filelock import FileLock

from companion.console import note
from companion.errors import CompanionError
from companion.files import cache_folder, digest
from companion.launch import launch
from companion.launch.handle import COURSE_LLAMA
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.train.prepare import open_sources


def named_path(name: str) -> Path:
    """For `course:tiny`, `course:tiny-sft` or `course:my_llama`, as `launch` prints them."""
    return COURSE_LLAMA if name == "course:my_llama" else course_model(name == "course:tiny-sft")


def course_model(fine_tuned: bool = False) -> Path:
    """The `tiny` recipe's model folder, or `tiny-sft`'s. Each is trained when first asked for."""
    name, start = ("tiny-sft", [f"init_from={course_model()}"]) if fine_tuned else ("tiny", [])
    recipe = load_recipe(name, start)
    key = digest(recipe.settings(), open_sources(recipe)["train"].fingerprint)
    run = RunFolder(cache_folder() / "course" / key / name)
    run.path.mkdir(parents=True, exist_ok=True)
    with FileLock(run.path.with_suffix(".lock")):  # two lessons may ask at once
        if not run.model.exists():
            doing = "Fine-tuning" if fine_tuned else "Training"
            note(f"{doing} the course's own model. It takes about a minute, and happens only once.")
            with redirect_stdout(io.StringIO()):  # its command is of no use to a reader
                launched = launch(name, *start, out=run.path)
            launched.follow()
        if not run.model.exists():
            raise CompanionError("The course's own model was stopped early. Run this again.")
    return run.model
