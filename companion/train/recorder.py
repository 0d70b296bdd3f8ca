"""What a run leaves in its folder: metrics, samples, checkpoints and the final model."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from companion.errors import TrainingFailed, first_line
from companion.files import append_record, draft_of, flush_to_disk, read_records
from companion.folders import new_folder, remove_folder
from companion.model import save_model
from companion.run import RunFolder
from companion.tokenizer import Tokenizer, save_tokenizer


class Saveable(Protocol):
    """One of our backends, or what a `Trainer` runs on."""

    def whole_model(self) -> Any: ...
    def save(self, folder: Path) -> None: ...


class Recorder:
    """Every rank calls it. Only rank 0 writes, but for the shards of a checkpoint."""

    def __init__(
        self,
        run: RunFolder,
        tokenizer: Tokenizer,
        keep: int,
        rank: int,
        write_model: Callable[[Any, Path], None] = save_model,
        write_adapter: Callable[[Any, Path], None] | None = None,
    ) -> None:
        self.run, self.tokenizer, self.keep, self.writes = run, tokenizer, keep, rank == 0
        self.write_model, self.write_adapter = write_model, write_adapter

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        measured = {name: value for name, value in values.items() if value is not None}
        if self.writes and measured:
            append_record(self.run.metrics, {"step": step, **measured})

    def sample(self, step: int, backend: Saveable, write: Callable[[Any], dict[str, str]]) -> None:
        if model := backend.whole_model():
            append_record(self.run.samples, {"step": step, **write(model)})

    def checkpoint(self, step: int, backend: Saveable) -> None:
        """A checkpoint is a model folder, or with LoRA an adapter, and the optimizer's state."""
        path = self.run.checkpoint(step)
        if not (model := backend.whole_model()):
            with self._saving(path):
                return backend.save(draft_of(path))
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise TrainingFailed(
                f"The weights became NaN or infinite at step {step}, so the run stopped. "
                f"{self.what_is_kept()} Try a lower lr."
            )
        flush_to_disk(self.run.metrics)
        with self._model_folder(path) as draft:
            (self.write_adapter or self.write_model)(model, draft)
            backend.save(draft)
        self.run.write_status(step=step)
        self._prune()

    def stopped(self) -> None:
        if self.writes:
            self.run.write_status(state="stopped")

    def finished(self, backend: Saveable) -> None:
        if model := backend.whole_model():
            if self.write_adapter:
                with self._model_folder(self.run.adapter) as draft:
                    self.write_adapter(model, draft)
            with self._model_folder(self.run.model) as draft:
                self.write_model(model, draft)
            self.run.write_status(state="finished")

    def stop_unless_finite(self, name: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise TrainingFailed(
                f"The {name} became {value} at step {step}, so the run stopped. "
                f"{self.what_is_kept()} Try a lower lr, a longer warmup or dtype=float32."
            )

    def what_is_kept(self) -> str:
        if steps := self.run.checkpoint_steps():
            return f"The last good checkpoint is {self.run.checkpoint(steps[-1])}."
        return "No checkpoint had been saved yet."

    @contextmanager
    def _model_folder(self, path: Path) -> Iterator[Path]:
        with self._saving(path), new_folder(path) as draft:
            yield draft
            save_tokenizer(self.tokenizer, draft)

    @contextmanager
    def _saving(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:
            raise TrainingFailed(
                f"Could not save {path} ({first_line(error.__context__ or error)}). If the disk is "
                f"full, free some space and run the same command again. {self.what_is_kept()}"
            ) from error

    def _prune(self) -> None:
        steps = self.run.checkpoint_steps()
        val_losses = {
            record["step"]: record["val_loss"]
            for record in read_records(self.run.metrics)
            if "val_loss" in record and record["step"] in steps
        }
        best = min(val_losses, key=val_losses.__getitem__, default=None)
        for step in steps[: -self.keep]:
            if step != best:
                remove_folder(self.run.checkpoint(step))
