import math
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Trainer

from companion.data.batches import collate, shuffled_rows
from companion.data.packed import Packed
from companion.errors import CompanionError, TrainingFailed
from companion.files import read_json, read_records, write_json
from companion.model import load_model
from companion.recipe import load_recipe
from companion.run import RunFolder
from companion.tokenizer import load_tokenizer, save_tokenizer, train_tokenizer
from companion.train.hf.run import Progress
from companion.train.rank import load_rows
from tests.helpers import (
    assert_close,
    exchange,
    losses,
    metrics,
    repeatable,
    train,
    weights,
    write_jsonl,
)
from tests.train.hf.models import TRAINER, rewind, run, save_tiny, what_ran

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr("companion.train.hf.engine.SAMPLE_TOKENS", 4)


def test_pretraining_our_shape_gives_our_loops_numbers(tmp_path, text_file):
    settings = ["micro_batch_size=3", "eval_every=6", "warmup=2", "schedule=cosine"]
    ours = train(tmp_path / "ours", text_file, *settings)
    theirs = train(tmp_path / "theirs", text_file, TRAINER, *settings)

    assert len(theirs) == 7
    assert_close(repeatable(theirs), repeatable(ours), 1e-5)
    assert_close(weights(tmp_path / "theirs"), weights(tmp_path / "ours"), 1e-4)
    assert what_ran(tmp_path / "theirs", "trainer", "backend", "world_size", "dtype") == (
        "transformers",
        "single",
        1,
        "float32",
    )
    assert [line["step"] for line in read_records(tmp_path / "theirs/samples.jsonl")] == [0, 6]
    assert load_model(tmp_path / "theirs").config == load_model(tmp_path / "ours").config


# In the manner of Qwen's: a system turn of its own, and a newline after each turn's end.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|system|>\nBe kind.<|end|>\n{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>\n{% if m.role == 'assistant' %}OPEN"
    "{{ m.content }}<|end|>CLOSE{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def test_the_loss_is_the_models_own_on_the_answers_of_its_own_template(tmp_path, qwen):
    start = shutil.copytree(qwen, tmp_path / "start")
    (start / "chat_template.jinja").write_text(TEMPLATE.replace("OPEN", "").replace("CLOSE", ""))
    chats = [
        exchange("Who?", "Mia did.") + exchange("And then what?", "She ran all the way home."),
        [{"role": "system", "content": "Be brief."}, *exchange("Where is the kite?", "Up.")],
    ]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    settings = ["objective=sft", "batch_size=2", "micro_batch_size=1", "steps=1", "seq_len=100"]
    run(tmp_path / "run", data, f"init_from={start}", f"data.val={data}", *settings)

    judge = PreTrainedTokenizerFast.from_pretrained(start, pad_token="<|end|>")
    marked = TEMPLATE.replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}")
    batch = judge.apply_chat_template(
        chats,
        chat_template=marked,
        padding=True,
        return_tensors="pt",
        return_assistant_tokens_mask=True,
    )
    labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
    assert judge.decode(labels[1][labels[1] >= 0]) == "Up.<|end|>"
    expected = AutoModelForCausalLM.from_pretrained(start)(**batch, labels=labels).loss.item()
    assert losses(metrics(tmp_path / "run")) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    "kind", ["gpt2", *(pytest.param(k, marks=slow) for k in ("mixtral", "bloom"))]
)
def test_other_architectures_learn_and_resume_exactly(tmp_path, text_file, tokenizer, kind):
    start, out = save_tiny(kind, tmp_path / "start", tokenizer), tmp_path / "run"
    settings = [f"init_from={start}", "save_every=3", "eval_every=6", "eval_batches=1"]
    run(out, text_file, *settings)
    unbroken, final = metrics(out), weights(out)
    assert unbroken[-1]["val_loss"] < unbroken[0]["val_loss"]

    rewind(out, 3)
    shutil.rmtree(start)
    run(out, text_file, *settings)
    assert losses(metrics(out)) == losses(unbroken)
    assert_close(weights(out), final, 0)
    model, found = AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)
    assert model.config.model_type == kind and model.config.use_cache
    assert not any(found.values())


def test_a_config_gives_the_architecture_and_the_recipe_may_resize_it(tmp_path, text_file, qwen):
    sizes = ["model.n_layers=3", "model.dim=16", "model.rope_theta=500", "steps=1"]
    run(tmp_path, text_file, f"model.config={qwen}", *sizes)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "model").config
    assert (config.model_type, config.num_hidden_layers, config.hidden_size) == ("qwen2", 3, 16)
    assert (config.rope_parameters["rope_theta"], config.max_position_embeddings) == (500, 32)
    assert config.vocab_size == read_json(qwen / "config.json")["vocab_size"]
    vocabularies = [load_tokenizer(folder)._backend.get_vocab() for folder in (tmp_path, qwen)]
    assert vocabularies[0] == vocabularies[1]


@slow
def test_a_bare_config_file_gets_a_new_tokenizer_and_its_ids(tmp_path, text_file, qwen, capsys):
    foreign = {"vocab_size": 151_936, "pad_token_id": 151_643, "bos_token_id": 151_643}
    write_json(tmp_path / "mine.json", read_json(qwen / "config.json") | foreign)
    run(tmp_path / "run", text_file, f"model.config={tmp_path / 'mine.json'}", "steps=1")
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config
    assert config.vocab_size == load_tokenizer(tmp_path / "run").vocab_size <= 2048
    assert "split text by qwen2's rules" in capsys.readouterr().err


@slow
def test_a_stop_saves_and_a_kill_before_the_final_model_loses_nothing(
    tmp_path, text_file, qwen, monkeypatch
):
    settings = [f"init_from={qwen}", "save_every=1", "keep_checkpoints=2"]
    folder, step = RunFolder(tmp_path), Trainer.training_step

    def asking(trainer, *arguments):
        if trainer.state.global_step == 1:
            folder.stop_request.touch()
        return step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "training_step", asking)
        assert run(tmp_path, text_file, *settings) == "stopped"
    assert folder.checkpoint_steps() == [1, 2] and not folder.model.exists()

    assert run(tmp_path, text_file, *settings) == "finished"
    assert folder.checkpoint_steps() == [5, 6]
    final = {name: weight.clone() for name, weight in weights(tmp_path).items()}
    rewind(tmp_path, 6)
    assert run(tmp_path, text_file, *settings) == "finished"
    assert_close(weights(tmp_path), final, 0)
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_nan_stops_the_run_and_keeps_a_good_checkpoint(tmp_path, text_file, qwen):
    with pytest.raises(TrainingFailed, match=r"became (nan|inf).*last good checkpoint"):
        run(tmp_path, text_file, f"init_from={qwen}", "lr=1e30", "save_every=1")
    kept = AutoModelForCausalLM.from_pretrained(RunFolder(tmp_path).newest_model())
    assert all(weight.isfinite().all() for weight in kept.parameters())


def test_an_overflow_in_float16_does_not_stop_the_run(tmp_path, text_file, monkeypatch):
    """As a GPU reports it: the norm is infinite, and accelerate knows of no skipped step."""
    on_log = Progress.on_log

    def overflowing(self, args, state, control, logs, **_):
        logs = logs | {"grad_norm": math.inf} if self.step == 2 else logs
        on_log(self, SimpleNamespace(fp16=True), state, control, logs)

    monkeypatch.setattr(Progress, "on_log", overflowing)
    lines = train(tmp_path / "run", text_file, TRAINER)
    assert [line["step"] for line in lines if "grad_norm" in line] == [1, 3, 4, 5, 6]


@slow
def test_ways_to_save_memory_keep_the_result(tmp_path, text_file, qwen):
    ways = {
        "plain": [],
        "recomputed": ["activation_checkpointing=true", "model.attention=plain"],
        "half": ["dtype=bfloat16"],
    }
    for name, settings in ways.items():
        run(tmp_path / name, text_file, f"init_from={qwen}", *settings)
    plain, recomputed, half = (losses(metrics(tmp_path / name)) for name in ways)
    assert_close(recomputed, plain, 1e-5)
    assert_close(half, plain, 1e-2)
    assert half != plain and what_ran(tmp_path / "half", "dtype") == ("bfloat16",)
    assert {weight.dtype for weight in weights(tmp_path / "half").values()} == {torch.float32}


@slow
@pytest.mark.parametrize("name", ["qwen2.5-1.5b", "qwen2.5-1.5b-sft"])
def test_the_qwen_recipes_step_on_a_tiny_qwen(tmp_path, text_file, chat_file, qwen, name):
    assert load_recipe(name).backend_for(1) == "deepspeed"
    sft = name.endswith("sft")
    model = f"init_from={qwen}" if sft else f"model.config={qwen}"
    run(
        tmp_path,
        chat_file if sft else text_file,
        model,
        "backend=auto",
        "deepspeed_config=null",
        "steps=1",
        recipe=name,
    )
    assert len(losses(metrics(tmp_path))) == 1


@slow
@pytest.mark.hub
def test_smollm2_learns_real_conversations(tmp_path, from_hub, real_data):
    start = from_hub("HuggingFaceTB/SmolLM2-135M")
    settings = ["objective=sft", "seq_len=96", "steps=5", "lr=2e-4", "warmup=0", "eval_every=5"]
    data = real_data / "instruct/oasst_messages.jsonl"
    run(tmp_path, data, f"init_from={start}", "batch_size=2", "eval_batches=4", *settings)
    before, *_, after = metrics(tmp_path)
    assert after["val_loss"] < before["val_loss"] - 0.05
    shutil.rmtree(RunFolder(tmp_path).checkpoints)  # 1.6 GB


def test_autotokenizer_gives_the_ids_that_a_qwen2_was_trained_on(tmp_path, tokenizer):
    """Fault 46. It splits text by Qwen's rules, whatever the folder says."""
    text = "In 2024 she said:\n\n  It's 1234.50.\n" * 200
    (file := tmp_path / "a.txt").write_text(text)
    save_tokenizer(train_tokenizer([text], 300), tmp_path / "words")
    config = save_tiny("qwen2", tmp_path / "qwen", tokenizer)
    run(tmp_path / "run", file, f"model.config={config}", f"tokenizer={tmp_path / 'words'}")
    packed = Packed(Path(read_json(tmp_path / "run" / "data.json")["train"]["packed"]))
    theirs = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert theirs.encode(text) == packed.tokens(0, len(packed) - 1).tolist()


def test_a_tokenizer_that_qwens_rules_would_ruin_is_refused(tmp_path, tokenizer, text_file):
    save_tokenizer(train_tokenizer(["Once upon a time"], 300, "char"), tmp_path / "words")
    config = save_tiny("qwen2", tmp_path / "qwen", tokenizer)
    with pytest.raises(CompanionError, match="that family's rules"):
        run(
            tmp_path / "run", text_file, f"model.config={config}", f"tokenizer={tmp_path / 'words'}"
        )


def test_a_mixture_of_experts_trains_its_balancing_loss(tmp_path, tokenizer, chat_file):
    """Fault 47. The judge is the model's own loss, with padding masked."""
    start = save_tiny("mixtral", tmp_path / "start", tokenizer)
    write_json(
        start / "config.json", read_json(start / "config.json") | {"router_aux_loss_coef": 1.0}
    )
    run(tmp_path / "run", chat_file, f"init_from={start}", "objective=sft", "steps=1", "seq_len=64")

    folder = RunFolder(tmp_path / "run")
    rows = shuffled_rows(load_rows(folder, load_recipe(folder.recipe))[0], 0, range(4))
    batch, model = collate(rows), AutoModelForCausalLM.from_pretrained(start)
    real = (
        torch.arange(batch.inputs.shape[1]) < torch.tensor([len(row[0]) for row in rows])[:, None]
    )
    targets = {"labels": batch.targets, "shift_labels": batch.targets}
    outputs = model(batch.inputs, attention_mask=real, output_router_logits=True, **targets)
    outputs.loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    [step] = metrics(folder.path)
    assert outputs.aux_loss > 1
    assert_close([step["loss"], step["grad_norm"]], [outputs.loss.item(), norm.item()], 1e-5)


def test_transformers_fetches_no_kernels(tmp_path, text_file):
    """Fault 48. For RWKV on a GPU, it would."""
    from transformers.integrations.hub_kernels import _kernels_enabled

    os.environ.pop("USE_HUB_KERNELS", None)
    assert _kernels_enabled()
    run(tmp_path, text_file, "steps=1")
    assert not _kernels_enabled()
