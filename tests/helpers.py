import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors.torch import load_file

from companion.data.stories import story
from companion.files import read_records
from companion.launch.foreground import train_in_foreground
from companion.model import Llama, LlamaConfig, save_model
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import save_tokenizer
from companion.workflows.export import export_hf

# `tiny`, made small enough for a step to take milliseconds.
SMALL = [
    "model.dim=32",
    "model.n_layers=2",
    "model.n_heads=4",
    "model.n_kv_heads=2",
    "model.vocab_size=300",
    "seq_len=32",
    "batch_size=4",
    "steps=6",
    "optimizer=adamw",
    "lr=0.003",
    "log_every=1",
    "eval_every=0",
    "devices=cpu",
]
QUICK = [*(key for key in SMALL if not key.startswith("model.")), "seq_len=64"]  # for init_from
# For a process that imports this folder. textstat installs a package named `tests` too.
OUR_TESTS = {"PYTHONPATH": str(Path(__file__).parents[1])}
COMPANION = [sys.executable, "-m", "companion"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = itertools.count(20_000 + 500 * WORKER)
PAUSE = """
import os, pathlib, sys, time
opened = []
def watch(event, about):
    if event == "open" and about[2] & (os.O_WRONLY | os.O_RDWR) and {name!r} in str(about[0]):
        opened.append(about[0])
        if len(opened) == {count}:
            pathlib.Path({sign!r}).touch()
            while os.path.exists({sign!r}):
                time.sleep(0.05)
sys.addaudithook(watch)
"""


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def story_texts(count):
    return [story(i).text for i in range(count)]


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def random_llama(seed=0, **changes):
    """Weights large enough for attention to be sharp, so that a slip shows in the logits."""
    torch.manual_seed(seed)
    shape = {"vocab_size": 97, "dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    model = Llama(LlamaConfig(**shape | {"max_seq_len": 64} | changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1, 0.2) if weight.ndim == 1 else weight.normal_(0, 0.15)
            if "q_proj" in name or "k_proj" in name:
                weight.mul_(2.5)
    return model.eval()


def save_base(folder, tokenizer, tied=True):
    """A base model. Its control tokens are twins of 40 unused ones, as in SmolLM2-135M."""
    model = random_llama(vocab_size=tokenizer.vocab_size, tie_embeddings=tied)
    for table in (model.model.embed_tokens.weight, model.lm_head.weight):
        table.data[1:46] = table.data[1].clone()
    save_model(model, folder)
    save_tokenizer(tokenizer, folder)
    return folder


def train(out, data, *overrides, recipe="tiny", nproc=None):
    """Train from this process, and return the metrics."""
    settings = load_recipe(recipe, [*SMALL, f"data.train={data}", *overrides])
    train_in_foreground(settings, out, nproc)
    return metrics(out)


def fine_tune(out, start, data, *overrides, recipe="tiny-sft", small=True):
    """The same from a model. `small` puts a few quick steps in the place of the recipe's own."""
    settings = [*QUICK * small, f"init_from={start}", f"data.train={data}", *overrides]
    train_in_foreground(load_recipe(recipe, settings), out, 1)
    return metrics(out)


def rewound(source, target, step=16):
    """A copy of a run, as if it had been stopped at `step`."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model"))
    run = RunFolder(target)
    for later in run.checkpoint_steps():
        if later > step:
            shutil.rmtree(run.checkpoint(later))
    run.write_status(state="stopped")
    return target


def train_arguments(out, data, *overrides):
    return ["train", "tiny", *SMALL, f"data.train={data}", *overrides, "--out", str(out)]


def metrics(out):
    return read_records(out / "metrics.jsonl")


def losses(records):
    return [record["loss"] for record in records if "loss" in record]


def repeatable(records):
    """Without what depends on the clock."""
    clock = ("tokens_per_s", "data_wait", "seconds")
    return [{key: record[key] for key in record if key not in clock} for record in records]


def steps_taken(out):
    return max((record["step"] for record in metrics(out)), default=0)


def weights(out):
    """As stored or, for a LoRA run, as `companion export` merges them."""
    if not (out / "model" / "adapter_config.json").exists():
        return load_file(out / "model" / "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        export_hf(out, Path(folder), "float32")
        return {k: w.clone() for k, w in load_file(Path(folder, "model.safetensors")).items()}


def assert_close(ours, theirs, tolerance):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def wait_until(condition):
    """It has no deadline of its own. If it never ends, the test's time-out shows the stack."""
    while not (found := condition()):
        time.sleep(0.05)
    return found


def free_port():
    """For a server that cannot pick its own. The system hands out none as low as these, and each
    of pytest's workers has its own, so nothing can take one before the server starts."""
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def planted(folder, source):
    """Variables with which every new Python runs this source first."""
    (folder / "planted").mkdir(exist_ok=True)
    (folder / "planted" / "sitecustomize.py").write_text(source)
    paths = [str(folder / "planted"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONDONTWRITEBYTECODE": "1"}


def pause_at(folder, name, count=1):
    """Variables that halt a new process as it opens a file to write, for the `count`th time.

    So a test can act at that very moment, however slow the machine. The file `folder/paused`
    appears when it has come, and deleting it lets the process go on.
    """
    (folder / "paused").unlink(missing_ok=True)
    return planted(folder, PAUSE.format(name=name, count=count, sign=str(folder / "paused")))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(arguments, **options):
    """A real `companion` process, which does not outlive the test."""
    options = {"stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    process = psutil.Popen([*COMPANION, *arguments], **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()
        if process.stderr:
            process.stderr.close()
