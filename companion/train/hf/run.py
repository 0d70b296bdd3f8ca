"""One rank of a run with `trainer=transformers`: build the parts, and let `Trainer` run."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from transformers import TrainerCallback, logging

from companion.data.batches import Rows
from companion.device import pick_dtype
from companion.folders import new_folder
from companion.inference.loading import check_vocabulary
from companion.recipe import Recipe
from companion.run import RunFolder
from companion.tokenizer import Tokenizer, load_tokenizer, save_tokenizer
from companion.train.backends.ddp import join_group, leave_group
from companion.train.hf.engine import Plain, TheirNextToken, Zero
from companion.train.hf.model import keep_kernels_local, transformers_config
from companion.train.hf.refusals import check_settings
from companion.train.hf.trainer import MicroBatches, make_trainer, take_accelerate_settings
from companion.train.hf.weights import (
    choose_weights,
    from_config,
    load_pretrained,
    read_adapter,
    save_base,
    save_pretrained,
    write_adapter,
)
from companion.train.loop import Step
from companion.train.new_vocabulary import fit_embeddings
from companion.train.optimizers import learning_rate
from companion.train.prepare import check_backend
from companion.train.recorder import Recorder
from companion.train.starting_model import new_model

AllRows = tuple[Rows, Rows | None, Rows | None]  # to train, to validate and to test on


def run_trainer(
    run: RunFolder, recipe: Recipe, rows: AllRows, devices: list[torch.device], rank: int | None
) -> None:
    """`devices` has one entry for each rank, and `rank` is None for a plain process."""
    keep_kernels_local()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if rank is None:
        return _train(run, recipe, rows, devices, 0, offload_weights=False)

    launched, offload_weights = take_accelerate_settings(recipe)
    if launched != recipe:
        check_settings(launched)
        check_backend(launched, devices)
    join_group(devices[rank], pick_dtype(launched.dtype, devices[rank]))
    _train(run, launched, rows, devices, rank, offload_weights)
    dist.barrier()
    leave_group()


def _train(
    run: RunFolder,
    recipe: Recipe,
    rows: AllRows,
    devices: list[torch.device],
    rank: int,
    offload_weights: bool,
) -> None:
    tokenizer = load_tokenizer(run.tokenizer)
    train_rows, val_rows, test_rows = rows
    start = max(run.checkpoint_steps(), default=0)
    steps = range(start + 1, recipe.total_steps(len(train_rows)) + 1)

    # The model comes before the trainer. Built after it under ZeRO-3, it would be born in shards,
    # and its random weights would depend on the number of ranks.
    model, parameters = _model_at(start, run, recipe, tokenizer, rank)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    objective = TheirNextToken(model, tokenizer, train_rows, val_rows, recipe)
    batches = MicroBatches(objective, steps, rank, len(devices))
    trainer = make_trainer(model, batches, recipe, devices[rank], run.logs, offload_weights)
    objective.trainer = trainer
    backend = Zero(objective) if trainer.is_deepspeed_enabled and steps else Plain(objective)
    write = write_adapter if recipe.lora.rank else save_pretrained
    recorder = Recorder(run, backend, steps, write, test_rows)

    def begin() -> None:
        backend.begin()
        libraries = ["transformers", "accelerate", *(["peft"] if recipe.lora.rank else [])]
        about = {"trainer": "transformers"} | {name: version(name) for name in libraries}
        recorder.begin(devices, parameters=parameters, trained_parameters=trained, **about)

    if steps:  # a run may have been killed between its last checkpoint and its model
        trainer.add_callback(Progress(backend, batches, recorder, begin))
        trainer.train()
    recorder.end()


class Progress(TrainerCallback):
    """A step's rows, dropout and rate all follow from its number, as in our own loop.

    So a resumed run is a new `Trainer`, given the saved state and the steps that are left.
    """

    def __init__(
        self, backend: Plain, batches: MicroBatches, recorder: Recorder, begin: Callable[[], None]
    ) -> None:
        self.backend, self.batches, self.recorder, self.begin = backend, batches, recorder, begin
        self.step = recorder.start
        self.lengthened = recorder.run.read_status().get("lengthened")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.begin()
        self.began = time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step += 1
        recipe = self.backend.recipe
        torch.manual_seed(crc32(f"{recipe.seed} {self.step} {self.backend.rank}".encode()))
        self.lr = learning_rate(recipe, self.step, self.recorder.last, self.lengthened)
        self.backend.set_learning_rate(self.lr)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        if "loss" not in logs:  # the summary at the end
            return
        [tokens] = self.backend.sum(self.batches.tokens)
        self.batches.tokens = 0
        grad_norm = logs.get("grad_norm")
        if self.backend.trainer.accelerator.optimizer_step_was_skipped:
            grad_norm = None if args.fp16 else math.nan  # in float16 an overflow is ordinary
        elif args.fp16 and not math.isfinite(grad_norm or 0.0):
            grad_norm = None  # a fused AdamW skips the update itself, and accelerate is not told

        seconds = time.perf_counter() - self.began
        self.recorder.after(Step(self.step, logs["loss"], self.lr, grad_norm, tokens, seconds))
        if self.recorder.was_stopped:
            control.should_training_stop = True
        self.began = time.perf_counter()


def _model_at(
    step: int, run: RunFolder, recipe: Recipe, tokenizer: Tokenizer, rank: int
) -> tuple[Any, int]:
    """The model as it was after a step, and its number of parameters without any adapters."""
    if step:
        model = load_pretrained(run.base if recipe.lora.rank else run.checkpoint(step), recipe)
    else:
        model = _new_model(recipe, tokenizer)
    if recipe.lora.rank and not step and rank == 0:
        with new_folder(run.base) as draft:
            save_base(model, recipe, draft)
            save_tokenizer(tokenizer, draft)
    parameters = model.num_parameters()
    model = choose_weights(model, recipe, run.read_status().get("token_rows", []))
    if recipe.lora.rank and step:
        read_adapter(model, run.checkpoint(step))
    return model, parameters


def _new_model(recipe: Recipe, tokenizer: Tokenizer) -> Any:
    config = transformers_config(recipe, tokenizer)
    if recipe.init_from:
        model = load_pretrained(recipe.init_from, recipe, config)
        if recipe.tokenizer:
            fit_embeddings(model, recipe.init_from, tokenizer)
            check_vocabulary(tokenizer, model.config.get_text_config().vocab_size)
        return model
    model = from_config(config, recipe)
    if not recipe.model.config:  # the very weights that our own loop would start from
        model.load_state_dict(new_model(recipe, tokenizer).state_dict())
    return model
