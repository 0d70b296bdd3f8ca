"""A recipe as a `Trainer`: its arguments, its batches and its loss."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset
from transformers import PrinterCallback, Trainer, TrainingArguments

from companion.data.batches import IGNORE, Batch
from companion.device import pick_dtype, take_device
from companion.errors import CompanionError
from companion.recipe import Recipe
from companion.train.deepspeed_config import deepspeed_config, import_deepspeed
from companion.train.objectives.next_token import NextToken


class MicroBatches(IterableDataset):
    """This rank's part of each of some steps, exactly as our own loop would take it."""

    def __init__(self, objective: NextToken, steps: range, rank: int, world_size: int) -> None:
        self.objective, self.steps, self.place = objective, steps, (rank, world_size)
        self.per_step = len(objective.train_batches(1, *self.place))
        self.tokens = 0  # handed out so far

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for step in self.steps:
            for batch in self.objective.train_batches(step, *self.place):
                self.tokens += batch.tokens
                yield as_inputs(batch)


def as_inputs(batch: Batch) -> dict[str, Any]:
    """Transformers puts a label under its own token, one place to the right of our target."""
    labels = F.pad(batch.targets, (1, 0), value=IGNORE)
    packed = {} if batch.positions is None else {"position_ids": batch.positions}
    return {"input_ids": batch.inputs, "labels": labels, "use_cache": False} | packed


def loss_share(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | int = 1) -> Tensor:
    """The summed loss over the count for the whole step. Not every model's own loss does this."""
    wanted = labels[:, 1:] != IGNORE
    logits, targets = outputs.logits[wanted].float(), labels[:, 1:][wanted]
    return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def balancing_weight(model: Any) -> float:
    """How much a mixture of experts' balancing loss counts, or 0 for any other model."""
    config = model.config.get_text_config()
    weights = (getattr(config, key, 0) for key in ("router_aux_loss_coef", "aux_loss_coef"))
    return next(filter(None, weights), 0) if hasattr(config, "output_router_logits") else 0


class RecipeTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], **options: Any) -> Tensor:
        """With experts, add the loss that keeps a few of them from taking every token.

        It is a mean over a micro-batch, so it counts by that micro-batch's share of the targets.
        """
        weight = balancing_weight(self.model)
        if not weight:
            return super().compute_loss(model, inputs, **options)
        is_target = inputs["labels"][:, 1:] != IGNORE
        inputs = inputs | {"output_router_logits": True}
        if "position_ids" not in inputs:  # a mask would let packed conversations see one another
            inputs["attention_mask"] = is_target.flip(1).cumsum(dim=1).flip(1) > 0
            inputs["attention_mask"][:, 0] = True  # even in a row that is only padding
        loss, outputs = super().compute_loss(model, inputs, **options | {"return_outputs": True})
        share = self.args.world_size * is_target.sum() / options["num_items_in_batch"]
        return loss + weight * share * outputs.aux_loss

    def get_train_dataloader(self) -> DataLoader:
        """The batches are already shuffled, padded and dealt to the ranks."""
        return DataLoader(self.train_dataset, batch_size=None)

    def create_optimizer(self, *arguments: Any, **options: Any) -> torch.optim.Optimizer:
        """Freezing may leave a group empty. DeepSpeed would drop it under the scheduler's feet."""
        optimizer = super().create_optimizer(*arguments, **options)
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer


class OneDeviceArguments(TrainingArguments):
    """A lone process would otherwise spread over every GPU, starting from the first."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)

    @property
    def device(self) -> torch.device:
        default = super().device
        return self.distributed_state.device if default.type == "cuda" else default


def make_trainer(
    model: Any,
    batches: MicroBatches,
    recipe: Recipe,
    device: torch.device,
    scratch: Path,
    offload_weights: bool,
) -> Trainer:
    dtype = pick_dtype(recipe.dtype, device)
    deepspeed: dict[str, Any] | None = None
    if recipe.backend_for(1) == "deepspeed":
        import_deepspeed(device)
        deepspeed = deepspeed_config(recipe, dtype)
        deepspeed |= {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
        }
        if offload_weights:
            deepspeed["zero_optimization"]["offload_param"] = {"device": "cpu"}
    os.environ["DS_ACCELERATOR"] = device.type  # or DeepSpeed warns on stdout, even when unused
    if device.type == "cuda":
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)

    arguments = OneDeviceArguments(
        output_dir=str(scratch),
        max_steps=max(1, len(batches.steps)),
        per_device_train_batch_size=1,  # one item of `batches` is a whole micro-batch
        gradient_accumulation_steps=batches.per_step,
        optim="adamw_torch" if device.type == "mps" else "adamw_torch_fused",
        learning_rate=recipe.lr,
        lr_scheduler_type="constant",  # `Progress` sets each step's rate
        adam_beta2=0.95,
        weight_decay=recipe.weight_decay,
        max_grad_norm=recipe.grad_clip,
        seed=recipe.seed,
        use_cpu=device.type == "cpu",  # without it, CPU ranks would not connect
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        deepspeed=deepspeed,
        ddp_find_unused_parameters=True,  # a model that can also see has weights that text skips
        activation_checkpointing=recipe.activation_checkpointing,
        torch_compile=recipe.compile is True,
        use_cache=getattr(model.config, "use_cache", True),  # it ends up in the saved config
        logging_steps=1,
        logging_nan_inf_filter=False,  # it would report an average in place of a NaN
        save_strategy="no",  # resuming from its own checkpoints under DeepSpeed runs pickles
        disable_tqdm=True,
        report_to="none",
    )
    take_device(device)  # the arguments may have chosen GPU 0
    trainer = RecipeTrainer(model, arguments, train_dataset=batches, compute_loss_func=loss_share)
    trainer.remove_callback(PrinterCallback)
    return trainer


DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
UNSUPPORTED = ("FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


def take_accelerate_settings(recipe: Recipe) -> tuple[Recipe, bool]:
    """The recipe with the file's choices in it, and whether ZeRO-3 should offload the weights.

    `accelerate launch` hands its config file over in variables. They are removed, so that
    `Trainer` has one source for each setting.
    """

    def take(name: str) -> str | None:
        value = os.environ.pop(f"ACCELERATE_{name}", "")
        return None if value.lower() in ("", "none", "no", "false") else value

    if used := [name for name in UNSUPPORTED if take(f"USE_{name}")]:
        raise CompanionError(
            f"accelerate's config file asks for {used[0]}, which trainer=transformers does not "
            "run. Use distributed_type: DEEPSPEED or MULTI_GPU."
        )
    changes: dict[str, object] = {}
    precision = take("MIXED_PRECISION")
    if precision and recipe.dtype == "auto":
        if precision not in DTYPES:
            raise CompanionError(
                f"mixed_precision: {precision} is not supported. Use bf16 or fp16."
            )
        changes["dtype"] = DTYPES[precision]
    if not take("USE_DEEPSPEED"):
        return recipe.model_copy(update=changes), False

    if recipe.backend == "ddp":
        raise CompanionError(
            "The recipe says backend=ddp, and accelerate's config file says DeepSpeed. Drop one."
        )
    changes["backend"] = "deepspeed"
    take("CONFIG_DS_FIELDS")
    if file := take("DEEPSPEED_CONFIG_FILE"):
        changes |= {"deepspeed_config": file, "zero_stage": None}
    elif stage := take("DEEPSPEED_ZERO_STAGE"):
        changes["zero_stage"] = int(stage)
    optimizer, weights = (
        take(f"DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")
    )
    if "nvme" in (optimizer, weights):
        raise CompanionError("Offloading to nvme is not supported. Offload to cpu.")
    if optimizer:
        changes["offload_optimizer"] = True
    return recipe.model_copy(update=changes), bool(weights)
