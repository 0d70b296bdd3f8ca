"""How fast is greedy decoding beside Transformers and llama.cpp, and what do 8 bits cost?

python benchmarks/decoding.py [--text FILE] [--model MODEL] [--new-tokens 64] [--repeats 5]

Everything runs on the CPU, on the same number of threads. A time covers reading the prompt and
writing the new tokens, and not loading. llama.cpp takes part if `llama-bench` is on PATH, which
makes up a prompt of the same length, and chooses no tokens. Build it on the machine that runs it:
a packaged build may lack AVX2 (conda-forge's 9222 does), and that would flatter us.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from side_by_side import in_turn, ratio, spread
from torch.nn import functional as F

from companion.hub import find_model
from companion.inference import Sampling, generate, load
from companion.inference.generate import Decoder, encode_prompt
from companion.model import Llama
from companion.model.int8 import FEW_ROWS
from companion.tokenizer import load_tokenizer
from companion.workflows.export import export_gguf

PROMPT = "Once upon a time, in a village by the sea, there lived"
PROFILED = 20  # tokens
SAME_PRECISION = {"float32": "float32", "int8": "q8_0"}  # ours, and llama.cpp's


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate(write: Callable[[], list[int]], tokens: int) -> float:
    start = time.perf_counter()
    assert len(write()) == tokens
    return round(tokens / (time.perf_counter() - start), 2)


def llama_cpp_rate(file: Path, prompt: int, tokens: int) -> float:
    command = ["llama-bench", "-m", str(file), "-t", str(torch.get_num_threads()), "-ngl", "0"]
    command += ["-p", "0", "-n", "0", "-pg", f"{prompt},{tokens - 1}", "-r", "1", "-o", "json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return round(tokens / report[0]["avg_ns"] * 1e9, 2)


def perplexity(model: Llama, rows: torch.Tensor) -> float:
    """One token at a time, and so through the kernels that decoding uses."""
    decoder, losses = Decoder(model, rows[:, :1].tolist(), model.config.vocab_size), []
    for tokens in rows.T[1:]:
        losses.append(F.cross_entropy(decoder.logits, tokens).item())
        decoder.append(tokens)
    return math.exp(statistics.mean(losses))


def profile(model: Llama, prompt: list[int]) -> str:
    """A token's time, and how much of that goes on the matrices alone."""
    decoder, token = Decoder(model, [prompt], model.config.vocab_size), torch.tensor(prompt[-1:])
    decoder.append(token)

    layers = [layer for layer in model.modules() if hasattr(layer, "out_features")]
    inputs = [torch.ones(1, 1, layer.in_features) for layer in layers]

    @torch.no_grad()
    def products() -> None:
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)

    times = [(seconds(partial(decoder.append, token)), seconds(products)) for _ in range(PROFILED)]
    whole, part = map(statistics.median, zip(*times, strict=True))
    size = sum(layer.weight.nbytes for layer in layers)
    return (
        f"{whole * 1e3:.1f} ms a token, of which {part * 1e3:.1f} ms reads {size / 1e6:.0f} MB "
        f"of matrices ({size / part / 1e9:.0f} GB/s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, to measure perplexity on")
    parser.add_argument("--window", type=int, default=128, help=f"{FEW_ROWS} of these are scored")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    count, folder = options.new_tokens, find_model(options.model)

    models = {dtype: load(folder, "cpu", dtype)[0] for dtype in SAME_PRECISION}
    tokenizer = load_tokenizer(folder)
    tokenizer.stop_ids = []  # everyone writes to the end
    prompt = encode_prompt(tokenizer, PROMPT)
    if len(prompt) + max(count, PROFILED + 1) > models["int8"].config.max_seq_len:
        parser.error("--new-tokens is too many for this model's context")
    if options.text:
        ids = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8-sig")))
        if len(ids) < FEW_ROWS * (options.window + 1):
            parser.error(f"--text needs {FEW_ROWS * (options.window + 1)} tokens, not {len(ids)}")
        windows = ids.unfold(0, options.window + 1, len(ids) // FEW_ROWS)[:FEW_ROWS]
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def ours(dtype: str, tokens: int = count) -> list[int]:
        sampling = Sampling(temperature=0, max_new_tokens=tokens)
        return generate(models[dtype], tokenizer, PROMPT, sampling).token_ids

    def theirs(tokens: int = count) -> list[int]:
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        return peer.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()

    few = min(count, 16)  # this warms everyone up, too
    print(f"The first {few} tokens are Transformers':")
    expected = theirs(few)
    for dtype in models:
        print(f"  {dtype:8} {ours(dtype, few) == expected}")

    contenders = {"Transformers float32": partial(rate, theirs, count)}
    with tempfile.TemporaryDirectory() as scratch:
        for dtype, precision in SAME_PRECISION.items():
            contenders[dtype] = partial(rate, partial(ours, dtype), count)
            if shutil.which("llama-bench"):
                file = export_gguf(folder, Path(scratch, f"{precision}.gguf"), precision)
                run = partial(llama_cpp_rate, file, len(prompt), count)
                contenders[f"llama.cpp {precision}"] = run
        rates = in_turn(contenders, options.repeats)

    print(f"Tokens a second: {count} after {len(prompt)}, on {torch.get_num_threads()} threads")
    for name, values in rates.items():
        print(f"  {name:21} {spread(values, '.1f')}")
    for dtype, precision in SAME_PRECISION.items():
        for other in ("Transformers float32", f"llama.cpp {precision}"):
            if other in rates:
                print(f"{dtype} / {other}: {ratio(rates[dtype], rates[other])}")
    for dtype, model in models.items():
        print(f"{dtype}: {profile(model, prompt)}")
    if options.text:
        full, rounded = (perplexity(model, windows) for model in models.values())
        print(
            f"Perplexity on {FEW_ROWS} windows of {options.window} tokens, spread over the text: "
            f"float32 {full:.3f}, int8 {rounded:.3f} ({rounded / full - 1:+.2%})"
        )


if __name__ == "__main__":
    main()
