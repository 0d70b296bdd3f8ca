"""Write a model in a form that other programs can use, and upload it to the hub if asked."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from companion.console import note
from companion.errors import CompanionError, did_you_mean, first_line, require
from companion.files import draft_of, expanded, flush_to_disk, write_text
from companion.folders import output_folder, refuse_to_overwrite
from companion.hub import TOKEN_WITHHELD, base_of, find_model, withholds_token
from companion.inference.gguf_file import PRECISIONS, check_range, write_gguf
from companion.inference.loading import check_vocabulary
from companion.model import Llama, load_model, save_model
from companion.model.folder import (
    code_file,
    is_reward_model,
    load_config,
    load_reward_model,
    stored_dtype,
)
from companion.model.reward import RewardModel
from companion.recipe import load_recipe
from companion.run import RunFolder, is_run
from companion.tokenizer import load_tokenizer, save_tokenizer
from companion.workflows.model_card import model_card
from companion.workflows.modelfile import modelfile

SIXTEEN_BITS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def export_hf(name: str | Path, out: Path, dtype: str = "auto") -> None:
    """A stock Transformers folder, with a model card. `auto` keeps the weights' precision."""
    out = expanded(out)
    refuse_to_overwrite(out)
    folder = find_model(name)
    kind = SIXTEEN_BITS.get(_usual_dtype(folder) if dtype == "auto" else dtype, torch.float32)
    if base_of(folder) and not _is_a_llama(folder):
        return _merge_with_peft(folder, out, kind)
    model = _load(folder, kind)
    if kind == torch.float16 and not all(weight.isfinite().all() for weight in model.parameters()):
        for key, weight in _load(folder, torch.float32).state_dict().items():  # before rounding
            check_range(key, weight, "F16")
    tokenizer = load_tokenizer(folder)
    check_vocabulary(tokenizer, model.config.vocab_size)
    with output_folder(out) as draft:
        save_model(model, draft)
        save_tokenizer(tokenizer, draft)
        write_text(draft / "README.md", model_card(name, folder, model))


def _is_a_llama(folder: Path) -> bool:
    try:
        load_config(folder)
    except CompanionError:
        return False
    return True


def _merge_with_peft(adapter: Path, out: Path, kind: torch.dtype) -> None:
    """For LoRA on another architecture, which `trainer=transformers` has trained."""
    require("transformers", "trainer", "Merging an adapter into a model that is not a Llama")
    from companion.train.hf.model import keep_kernels_local
    from companion.train.hf.weights import load_pretrained, save_pretrained

    keep_kernels_local()
    model = load_pretrained(adapter, load_recipe("tiny"))  # any recipe: it only names the attention
    if kind == torch.float16:
        for key, weight in model.state_dict().items():
            check_range(key, weight, "F16")
    with output_folder(out) as draft:
        save_pretrained(model.to(kind), draft)
        save_tokenizer(load_tokenizer(adapter), draft)


def export_gguf(name: str | Path, out: str | Path, precision: str = "float16") -> Path:
    """A file for llama.cpp, and Ollama's Modelfile beside it. Return the file.

    `out` is that file if it ends in `.gguf`, and else a new folder for the two.
    `precision` is `float16`, `bfloat16`, `float32` or `q8_0`.
    """
    if precision not in PRECISIONS:
        raise CompanionError(f"Cannot export as {precision}. {did_you_mean(precision, PRECISIONS)}")
    require("gguf", "gguf", "Exporting to GGUF")
    out = expanded(out)
    file, for_ollama = gguf_files(out)
    if re.search(r'["\n\r]', file.name):
        raise CompanionError("A Modelfile cannot name a file with a quote or a line break in it.")
    if file != out:
        refuse_to_overwrite(out)
    elif taken := [path for path in (file, for_ollama) if path.exists()]:
        raise CompanionError(f"{taken[0]} already exists. Choose a new name.")

    folder = find_model(name)
    if is_reward_model(folder):
        raise CompanionError(
            f"{name} is a reward model, and GGUF export is for models that write text. Use "
            "--format hf."
        )
    if code_file(folder):
        raise CompanionError(
            f"{name} does not compute what a Llama computes, and llama.cpp cannot run its code. "
            "Use --format hf, which keeps the code with the weights."
        )
    # Load without rounding. An adapter's small changes would be lost in its base's 16 bits.
    dtype = "float32" if base_of(folder) else stored_dtype(folder)
    model = load_model(folder, SIXTEEN_BITS.get(dtype, torch.float32))
    tokenizer = load_tokenizer(folder)
    check_vocabulary(tokenizer, model.config.vocab_size)
    text = modelfile(file.name, tokenizer, model.config.max_seq_len)

    if file != out:
        with output_folder(out) as draft:
            write_gguf(model, tokenizer, draft / file.name, precision)
            write_text(draft / for_ollama.name, text)
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_gguf(model, tokenizer, draft_of(file), precision)
        flush_to_disk(draft_of(file))
        write_text(for_ollama, text)
        draft_of(file).replace(file)
    finally:
        draft_of(file).unlink(missing_ok=True)
    return file


def gguf_files(out: Path) -> tuple[Path, Path]:
    """Where the model and its Modelfile go."""
    if out.suffix.lower() == ".gguf":
        return out, out.with_suffix(".Modelfile")
    return out / "model.gguf", out / "Modelfile"


def _load(folder: Path, kind: torch.dtype) -> Llama | RewardModel:
    if is_reward_model(folder):
        return load_reward_model(folder).to(kind)
    return load_model(folder, kind)


def _usual_dtype(folder: Path) -> str:
    """What a LoRA run leaves is in float32, but its precision is that of the model it adapted."""
    for run in map(RunFolder, folder.absolute().parents[:2]):
        if is_run(run.path) and (run.adapter.exists() or base_of(folder)) and run.base.exists():
            return run.read_status().get("base_dtype") or stored_dtype(run.base)
    return stored_dtype(folder)


WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")


def check_push(repository: str) -> None:
    """What can be known without the network, and so before the export."""
    import huggingface_hub as hub

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII):
        raise CompanionError(f"--push takes a hub name as owner/name, not {repository!r}.")
    if not hub.get_token():
        raise CompanionError("--push needs a token that may write. Run `hf auth login` first.")
    if withholds_token():
        raise CompanionError(f"--push needs your token. {TOKEN_WITHHELD} Or unset HF_ENDPOINT.")


def push(files: Sequence[Path], repository: str, public: bool = False) -> str:
    """Add the files in one commit, and return the model's address."""
    import huggingface_hub as hub

    api = hub.HfApi()
    kept = f"The export is in {files[0].parent}, and `hf upload` can send it from there."
    try:
        address = api.create_repo(repository, private=not public, exist_ok=True)
        there = api.model_info(repository)
        is_private, ours = there.private, {file.name for file in files}
        for name in (file.rfilename for file in there.siblings or []):
            if name in ours or name.lower().endswith(WEIGHTS):
                raise CompanionError(
                    f"{repository} already holds {name!r}, so nothing was uploaded. Choose "
                    f"another name. {kept}"
                )
        if not is_private and not public:
            raise CompanionError(
                f"{repository} already exists and is public, so nothing was uploaded. Choose "
                f"another name, or add --public. {kept}"
            )
        additions = [hub.CommitOperationAdd(file.name, file) for file in files]
        api.create_commit(repository, additions, commit_message="Add the exported model")
    except CompanionError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        raise CompanionError(
            f"Could not push to {repository} ({first_line(error)}). Check the network, and that "
            f"your token may write there. {kept}"
        ) from error
    if is_private and public:
        note(f"{repository} already existed as a private model, and stays private.")
    return str(address)
