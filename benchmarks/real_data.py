"""Does a tiny model learn from real files, as they come?

python benchmarks/real_data.py FOLDER [KEY=VALUE ...]

FOLDER holds english/fairytaleqa_stories.jsonl, qa/fairytaleqa_questions.jsonl and
chinese/cmrc2018_wikipedia.txt. The settings apply to all three runs.
"""

import argparse
import json
import tempfile
from pathlib import Path

from companion.files import read_records
from companion.inference import Sampling, generate_batch, load
from companion.launch.foreground import train_in_foreground
from companion.recipe import load_recipe


def train(out: Path, recipe: str, *settings: str) -> list[float]:
    """The held-out loss before and after."""
    train_in_foreground(load_recipe(recipe, settings), out, nproc=1)
    losses = [r["val_loss"] for r in read_records(out / "metrics.jsonl") if "val_loss" in r]
    return [losses[0], losses[-1]]


def official_splits(path: Path, folder: Path) -> list[str]:
    """FairytaleQA splits by story, so no held-out question is about a story that was trained on."""
    lines = path.read_bytes().splitlines(keepends=True)
    for split in ("train", "val"):
        chosen = [line for line in lines if json.loads(line)["split"] == split]
        (folder / f"{split}-{path.name}").write_bytes(b"".join(chosen))
    return [f"data.{split}={folder / f'{split}-{path.name}'}" for split in ("train", "val")]


def fairytales(data: Path, folder: Path, settings: list[str]) -> dict[str, list[float]]:
    stories = official_splits(data / "english/fairytaleqa_stories.jsonl", folder)
    questions = official_splits(data / "qa/fairytaleqa_questions.jsonl", folder)
    base, mapping = folder / "stories", "data.columns=text=sections"
    pretrain = train(base, "tiny", *stories, mapping, "steps=300", "eval_batches=8", *settings)
    tuning = [f"init_from={base}", "seq_len=128", "batch_size=32", "steps=200", "eval_batches=32"]
    sft = train(folder / "sft", "tiny-sft", *questions, *tuning, "eval_every=200", *settings)
    return {"pretrain": pretrain, "sft": sft}


def chinese(data: Path, folder: Path, settings: list[str]) -> tuple[list[float], list[str]]:
    text = [f"data.train={data / 'chinese/cmrc2018_wikipedia.txt'}", "data.documents=line"]
    size = ["model.vocab_size=4096", "steps=300"]
    losses = train(folder / "zh", "tiny", *text, *size, *settings)
    sampling = Sampling(temperature=0.8, top_k=40, max_new_tokens=60, seed=0)
    return losses, [c.text for c in generate_batch(*load(folder / "zh"), [""] * 128, sampling)]


def shares(samples: list[str]) -> dict[str, float]:
    """Bytes that make no character are decoded as U+FFFD."""
    text = "".join(samples)
    han = sum("\u4e00" <= character <= "\u9fff" for character in text)
    broken = text.count("\ufffd")
    return {"characters": len(text), "han": han / len(text), "broken": broken / len(text)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        losses = fairytales(options.data, Path(folder), options.settings)
        losses["chinese"], samples = chinese(options.data, Path(folder), options.settings)
    for name, (before, after) in losses.items():
        print(f"{name}: held-out loss {before:.3f} to {after:.3f}")
    print(shares(samples), *samples[:4], sep="\n")


if __name__ == "__main__":
    main()
