"""The commands that train, and that say how a run is doing."""

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from companion.cli.options import (
    TrustCode,
)
from companion.console import note
from companion.processes import import_torch
from companion.recipe import builtin_recipes, load_recipe

RecipeName = Annotated[
    str, Argument(metavar="RECIPE", help=f"A YAML file, or one of: {', '.join(builtin_recipes())}.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
STOPPED = 130


def quickstart(
    out: Annotated[Path, Option(help="A folder for both runs. The final model is in model/.")],
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None, Option(help="Your own data, in place of the stories. Can be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer and a tiny Llama, fine-tune it, evaluate it and sample from it."""
    import_torch()
    from companion.workflows import quickstart as workflow

    report = workflow.quickstart(out, data or [], overrides or [])
    if as_json:
        return print(json.dumps(report))
    print("After pretraining, it writes:\n")
    for sample in report["samples"]:
        print(textwrap.indent(sample, "    "), end="\n\n")
    for stage, loss in report["val_loss"].items():
        if loss is not None:
            print(f"Held-out loss after {stage}: {loss:.3f}")
    if "accuracy" in report:
        example = f"{report['example']['prompt']}\n> {report['example']['answer']}"
        print(f"\nAfter fine-tuning, it answers:\n\n{textwrap.indent(example, '    ')}\n")
        print(
            f"Of {report['questions']:,} questions on held-out synthetic stories it gets "
            f"{report['accuracy']:.1%} right. The best guess that ignores the story gets "
            f"{report['blind_guess']:.1%}."
        )
    print(f"\nThe model is in {report['model']}. Try it with `companion generate` or `chat`.")


def prepare(
    recipe: RecipeName,
    overrides: Overrides = None,
    trust_code: TrustCode = False,
) -> None:
    """Download, tokenize and pack, so that training needs no network."""
    settings = load_recipe(recipe, overrides or [])
    import_torch()
    from companion.train import prepare as preparing

    preparing.check_model(settings)
    prepared = preparing.prepare(settings, preparing.open_sources(settings), resumed=None)
    print(prepared.train.folder)


def train(
    recipe: RecipeName,
    out: Annotated[Path, Option(help="The run's folder.")],
    overrides: Overrides = None,
    nproc: Annotated[
        int | None, Option(min=1, help="Processes to train with. Default: one for each GPU.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Pretrain or fine-tune. Ctrl-C saves and stops, and the same command again resumes."""
    settings = load_recipe(recipe, overrides or [])
    import_torch()
    from companion.launch.as_rank import is_rank, train_as_rank
    from companion.launch.foreground import train_in_foreground

    ranked = is_rank(nproc)
    state = train_as_rank(settings, out) if ranked else train_in_foreground(settings, out, nproc)
    if state == "finished":
        print(out / "model")
    elif state:
        note("Stopped. The same command resumes.")
        raise typer.Exit(0 if ranked else STOPPED)  # a launcher takes any other code for a crash


def health(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, finished or not.")],
    as_json: AsJson = False,
) -> None:
    """Say what is wrong with a run, and what to change."""
    from companion.workflows import health as workflow

    report = workflow.health(run)
    print(json.dumps(report.as_dict()) if as_json else report)
