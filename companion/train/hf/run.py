"""One rank of a run with `trainer=transformers`: build the parts, and let `Trainer` run.

What happens between a `Trainer`'s steps: the rate, the checks, and the run folder's records.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from transformers import TrainerCallback, logging

from companion.device import pick_dtype
from companion.errors import CompanionError
from companion.folders import new_folder
from companion.inference.generate import as_text
from companion.inference.loading import check_vocabulary
from companion.recipe import Recipe
from companion.run import RunFolder
from companion.tokenizer import Tokenizer, load_tokenizer, save_tokenizer
from companion.train.backends.ddp import join_group, leave_group
from companion.train.backends.refusals import check_backend
from companion.train.hf.adapters import read_adapter, write_adapter
from companion.train.hf.engine import Plain, Zero
from companion.train.hf.model import keep_kernels_local, transformers_config
from companion.train.hf.refusals import check_settings
from companion.train.hf.trainer import MicroBatches, make_trainer, take_accelerate_settings
from companion.train.hf.weights import (
    choose_weights,
    from_config,
    load_pretrained,
    save_base,
    save_pretrained,
)
from companion.train.new_vocabulary import fit_embeddings
from companion.train.objectives import SAMPLE_TOKENS, NextToken
from companion.train.optimizers import due, learning_rate
from companion.train.rank import base_name, load_rows, record_environment
from companion.train.recorder import Recorder
from companion.train.starting_model import new_model


class Progress(TrainerCallback):
    """A step's rows, dropout and rate all follow from its number, as in our own loop.

    So a resumed run is a new `Trainer`, given the saved state and the steps that are left.
    """

    def __init__(
        self, engine: Plain, batches: MicroBatches, recorder: Recorder, begin: Callable[[], None]
    ) -> None:
        self.engine, self.batches, self.recorder, self.begin = engine, batches, recorder, begin
        self.objective, self.recipe = batches.objective, batches.objective.recipe
        self.step, self.steps = batches.steps.start - 1, batches.steps.stop - 1

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.begin()
        if self.step == 0 and self.recipe.eval_every:
            self.recorder.log(0, self._validate())
        self.tokens, self.seconds = 0.0, 0.0  # since the last logged step
        self.began = time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step += 1
        torch.manual_seed(crc32(f"{self.recipe.seed} {self.step} {self.engine.rank}".encode()))
        self.lr = learning_rate(self.recipe, self.step, self.steps)
        self.engine.set_rate(self.lr)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        if "loss" not in logs:  # the summary at the end
            return
        step, recipe, recorder = self.step, self.recipe, self.recorder
        tokens, stopping = self.engine.sum(self.batches.tokens, recorder.run.stop_request.exists())
        self.batches.tokens, self.tokens = 0, self.tokens + tokens
        self.seconds += time.perf_counter() - self.began

        grad_norm = logs.get("grad_norm")
        if self.engine.trainer.accelerator.optimizer_step_was_skipped:
            grad_norm = None if args.fp16 else math.nan  # in float16 an overflow is ordinary
        elif args.fp16 and not math.isfinite(grad_norm or 0.0):
            grad_norm = None  # a fused AdamW skips the update itself, and accelerate is not told
        recorder.stop_unless_finite("loss", logs["loss"], step)
        recorder.stop_unless_finite("gradient", grad_norm or 0.0, step)

        validation = self._validate() if due(recipe.eval_every, step, self.steps) else {}
        if validation or step == 1 or due(recipe.log_every, step, self.steps):
            measured = {"loss": logs["loss"], "lr": self.lr, "grad_norm": grad_norm}
            speed = {"tokens_per_s": round(self.tokens / self.seconds)}
            recorder.log(step, measured | speed | validation)
            self.tokens, self.seconds = 0.0, 0.0

        if stopping or step == self.steps or due(recipe.save_every, step, self.steps):
            recorder.checkpoint(step, self.engine)
        if stopping:
            control.should_training_stop = True
        self.began = time.perf_counter()

    def _validate(self) -> dict[str, float]:
        measured = {}
        if batches := self.objective.val_batches(self.engine.rank, self.engine.world_size):
            measured["val_loss"] = self.engine.evaluate(batches)
            self.recorder.stop_unless_finite("validation loss", measured["val_loss"], self.step)
        self.recorder.sample(self.step, self.engine, self._sample)
        return measured

    def _sample(self, model: Any) -> dict[str, str]:
        tokenizer, (prompt, shown) = self.objective.tokenizer, self.objective.sample_prompt()
        context = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        room = max(context, self.recipe.seq_len) - len(prompt) + 1 if context > 0 else SAMPLE_TOKENS
        ids = torch.tensor([prompt], device=model.device)
        torch.manual_seed(self.recipe.seed)
        written = model.eval().generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(SAMPLE_TOKENS, room),
            do_sample=True,
            top_k=40,
            eos_token_id=tokenizer.stop_ids,
            pad_token_id=tokenizer.eos_id,
            synced_gpus=False,  # only rank 0 is here
        )
        text = "".join(as_text(tokenizer, written[0, len(prompt) :].tolist()))
        return {"prompt": shown, "text": text}


def run_trainer(
    run: RunFolder, recipe: Recipe, devices: list[torch.device], rank: int | None
) -> None:
    """`devices` has one entry for each rank, and `rank` is None for a plain process."""
    keep_kernels_local()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if rank is None:
        return _train(run, recipe, devices, 0, offload_weights=False)

    launched, offload_weights = take_accelerate_settings(recipe)
    if launched != recipe:
        check_settings(launched)
        check_backend(launched, devices)
    join_group(devices[rank], pick_dtype(launched.dtype, devices[rank]))
    _train(run, launched, devices, rank, offload_weights)
    dist.barrier()
    leave_group()


def _train(
    run: RunFolder, recipe: Recipe, devices: list[torch.device], rank: int, offload_weights: bool
) -> None:
    tokenizer = load_tokenizer(run.tokenizer)
    rows, val_rows = load_rows(run, recipe)
    start, steps = max(run.checkpoint_steps(), default=0), recipe.total_steps(len(rows))
    recorder = _recorder(run, recipe, tokenizer, rank)

    # The model comes before the trainer. Built after it under ZeRO-3, it would be born in shards,
    # and its random weights would depend on the number of ranks.
    model, parameters = _model_at(start, run, recipe, tokenizer, rank)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    objective = NextToken(model, tokenizer, rows, val_rows, recipe)
    batches = MicroBatches(objective, range(start + 1, steps + 1), rank, len(devices))
    trainer = make_trainer(model, batches, recipe, devices[rank], run.logs, offload_weights)
    engine = (Zero if trainer.is_deepspeed_enabled and batches.steps else Plain)(trainer)

    def begin() -> None:
        engine.begin()
        ran = engine.what_runs()
        if ran["world_size"] != len(devices):
            raise CompanionError(
                f"{len(devices)} processes were asked for, but Trainer put this one in a group of "
                f"{ran['world_size']}. Unconnected processes would each train a model of their "
                f"own. Start the run with `companion train --nproc {len(devices)}`."
            )
        if start:
            engine.load(run.checkpoint(start))
        if rank == 0:
            libraries = ["transformers", "accelerate", *["deepspeed"] * isinstance(engine, Zero)]
            libraries += ["peft"] * bool(recipe.lora.rank)
            ran |= {"trainer": "transformers"} | {name: version(name) for name in libraries}
            record_environment(
                run, devices, parameters=parameters, trained_parameters=trained, **ran
            )
            where = {"step": start, "first_step": start, "steps": steps}
            run.write_status(state="running", training_since=time.time(), **where)

    progress = Progress(engine, batches, recorder, begin)
    if batches.steps:  # a run may have been killed between its last checkpoint and its model
        trainer.add_callback(progress)
        trainer.train()
    if progress.step < steps:
        recorder.stopped()
    else:
        recorder.finished(engine)


def _recorder(run: RunFolder, recipe: Recipe, tokenizer: Tokenizer, rank: int) -> Recorder:
    parts = (run, tokenizer, recipe.keep_checkpoints, rank)
    if not recipe.lora.rank:
        return Recorder(*parts, save_pretrained)
    return Recorder(
        *parts,
        # This merges in place, and is the last thing that a run does.
        write_model=lambda model, folder: save_pretrained(model.merge_and_unload(), folder),
        write_adapter=partial(write_adapter, base=base_name(run, recipe)),
    )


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
            save_base(model, draft)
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
