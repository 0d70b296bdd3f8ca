"""Do LoRA, QLoRA and DPO teach SmolLM2-135M something, from real files?

python benchmarks/adapting.py FOLDER [KEY=VALUE ...]

FOLDER holds instruct/oasst_messages.jsonl and preference/rasbt_preference.json. The settings apply
to all three runs.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from companion.files import read_records
from companion.inference import Sampling, generate, load
from companion.launch.foreground import train_in_foreground
from companion.model import load_model
from companion.model.bnb import quantize_blocks
from companion.recipe import load_recipe

SMOL = "HuggingFaceTB/SmolLM2-135M"
SHORT = [f"init_from={SMOL}", "batch_size=4", "steps=20", "eval_every=20", "eval_batches=99"]
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


def train(out: Path, recipe: str, *settings: str) -> list[dict[str, Any]]:
    train_in_foreground(load_recipe(recipe, [*SHORT, *settings]), out, nproc=1)
    return read_records(out / "metrics.jsonl")


def answer(model: str | Path) -> str:
    return generate(*load(model), QUESTION, Sampling(temperature=0, max_new_tokens=24)).text


def block_bytes() -> tuple[int, int]:
    """Of everything but the embeddings: in float32, and in NF4."""
    model, sizes = load_model(SMOL), []
    for _ in range(2):
        held = model.model.state_dict()
        sizes.append(sum(t.nbytes for name, t in held.items() if "embed_tokens" not in name))
        quantize_blocks(model)
    return sizes[0], sizes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    chats = [f"data.train={options.data / 'instruct/oasst_messages.jsonl'}", "seq_len=160"]
    pairs = [f"data.train={options.data / 'preference/rasbt_preference.json'}"]

    whole, rounded = block_bytes()
    print(f"Blocks: {whole / 1e6:.0f} MB, and {rounded / 1e6:.0f} MB in NF4: {rounded / whole:.3f}")
    print(f"Before: {answer(SMOL)!r}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, more in {"LoRA": [], "QLoRA": ["lora.quantize=nf4"]}.items():
            out = Path(folder, name)
            first, *_, last = train(out, "lora-sft", *chats, *more, *options.settings)
            print(f"{name}: held-out loss {first['val_loss']:.3f} → {last['val_loss']:.3f}")
            print(f"{name}: {answer(out)!r}", flush=True)
        first, second, *_, last = train(Path(folder, "DPO"), "lora-dpo", *pairs, *options.settings)
    print(f"DPO: first loss {second['loss']:.7f}")
    for key in ("val_loss", "val_accuracy"):
        print(f"DPO: {key} {first[key]:.3f} → {last[key]:.3f}")


if __name__ == "__main__":
    main()
