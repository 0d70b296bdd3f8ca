"""After `lora-sft` with its defaults on SmolLM2-135M, how many replies end by themselves?

    python benchmarks/ending.py chats.jsonl

The last 20 conversations are not trained on. Their first questions are asked of our merged model,
and of the adapter under peft, with sampling at a temperature of 0.8.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from companion.data.records import Text, as_conversation, canonical
from companion.data.sources import Reader, Source
from companion.inference import Sampling, generate_batch, load
from companion.launch.foreground import train_in_foreground
from companion.model.bnb import keep_bitsandbytes_local
from companion.recipe import load_recipe

ASKED, MOST_TOKENS = 20, 200


def ended_in_peft(adapter: Path, prompts: list[list[dict[str, str]]]) -> int:
    keep_bitsandbytes_local()
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer, GenerationConfig

    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    stop_ids = GenerationConfig.from_pretrained(adapter).eos_token_id
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 0, "max_new_tokens": MOST_TOKENS}
    torch.manual_seed(0)
    written = model.generate(**inputs, **sampling, eos_token_id=stop_ids)
    replies = written[:, inputs["input_ids"].shape[1] :]
    return int(torch.isin(replies, torch.tensor(stop_ids)).any(dim=1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="conversations, in any layout")
    parser.add_argument("--out", type=Path, help="keep the run here")
    options = parser.parse_args()
    records = Reader(Source([options.data]), chat=True)
    chats = [as_conversation(record) for record in records if not isinstance(record, Text)]
    prompts = [[dict(next(t for t in chat if t["role"] == "user"))] for chat in chats[-ASKED:]]

    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "chats.jsonl"), options.out or Path(folder, "run")
        file.write_text("".join(json.dumps(canonical(chat)) + "\n" for chat in chats[:-ASKED]))
        train_in_foreground(load_recipe("lora-sft", [f"data.train={file}"]), out)
        sampling = Sampling(max_new_tokens=MOST_TOKENS, seed=0)
        replies = generate_batch(*load(out), prompts, sampling)
        print(f"Ours: {sum(reply.finish == 'stop' for reply in replies)} of {ASKED} ended.")
        print(f"peft: {ended_in_peft(out / 'adapter', prompts)} of {ASKED} ended.")


if __name__ == "__main__":
    main()
