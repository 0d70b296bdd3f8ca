"""Plans for LoRA, freezing, packing, pairs and groups of replies, against real runs."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from companion.data.sources import Source
from companion.errors import CompanionError
from companion.files import read_json
from companion.model import Llama, load_model, save_model
from companion.model.reward import RewardModel
from companion.recipe import load_recipe
from companion.tokenizer import save_tokenizer
from companion.train.starting_model import adapt
from companion.workflows.extend import extend
from companion.workflows.plan import as_text, make_job, plan
from companion.workflows.plan.timing import share_of_work
from tests.helpers import SMALL, exchange, steps_taken, story_texts, train, write_jsonl


@pytest.fixture(scope="module")
def pair_file(tmp_path_factory):
    rows = [
        {"prompt": text[: 20 + 7 * i], "chosen": text[30:45], "rejected": text[40 : 45 + i]}
        for i, text in enumerate(story_texts(40))
    ]
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", rows)


def bytes_in(folder):
    """Without the small files that every model folder has."""
    files = (file for file in folder.rglob("*") if file.suffix in (".safetensors", ".pt"))
    return sum(file.stat().st_size for file in files)


@pytest.mark.parametrize(
    "changes",
    [
        "objective=sft data.packing=true lora.rank=24",
        "objective=sft freeze_except=layers.1",
        "objective=reward model.tie_embeddings=false",
        "objective=dpo",
        "objective=grpo grpo.reward=answer grpo.group_size=2 grpo.max_new_tokens=2",
    ],
)
def test_steps_parameters_and_disk_match_a_real_run(changes, pair_file, tmp_path):
    changes = [*changes.split(), "seq_len=80", "batch_size=8", "steps=null", "epochs=1"]
    unseen = [{"prompt": "Who is it?", "chosen": "A cat.", "rejected": "No."}]
    val = write_jsonl(pair_file.with_name("val.jsonl"), unseen)
    changes += ["model.dim=64", "save_every=2", "keep_checkpoints=99", f"data.val={val}"]
    found = plan("tiny", *SMALL, f"data.train={pair_file}", *changes, probe=False)
    train(tmp_path, pair_file, *changes)
    assert found["steps"] == steps_taken(tmp_path)
    for key in ("parameters", "trained_parameters"):
        assert found[key] == read_json(tmp_path / "env.json")[key]
    for part in ("checkpoints", "model", "base", "adapter"):
        assert found["disk"].get(part, 0) == pytest.approx(bytes_in(tmp_path / part), rel=0.05)
    packed = Path(read_json(tmp_path / "data.json")["train"]["packed"])
    size = sum(file.stat().st_size for file in packed.iterdir())
    assert found["disk"]["data"] == pytest.approx(size, rel=0.2)


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize(
    "trained", ["seed=0", "lora.rank=4", "freeze_except=layers.2", "freeze_except=embed_tokens"]
)
def test_the_share_of_work_is_pytorchs_count(trained, again):
    shape = ["model.dim=64", "model.n_layers=4", "model.n_heads=4", "model.n_kv_heads=2"]
    changes = [*shape, "model.vocab_size=99", "model.attention=plain", trained]
    recipe = load_recipe("83m", [*changes, f"activation_checkpointing={again}"])
    job, _ = make_job(recipe, "h100", None)
    model = Llama(job.config)
    model.model.activation_checkpointing = again

    def flops():
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 2, dtype=torch.long)).sum().backward()
        return counter.get_total_flops()

    whole = flops()
    adapt(model, recipe)
    # The plan does not know that nothing needs the gradient of the lowest block's input.
    assert share_of_work(job, 2) == pytest.approx(flops() / whole, rel=0.08)


def test_pairs_groups_and_second_models_take_their_memory(tmp_path, model_folder, tokenizer):
    row = {"prompt": "Who?", "chosen": "Mia did it.", "rejected": "Mia did it."}
    data = write_jsonl(tmp_path / "pairs.jsonl", [row] * 9)
    judge = RewardModel(load_model(model_folder), 0)
    save_model(judge, tmp_path / "judge")
    save_tokenizer(tokenizer, tmp_path / "judge")

    def memory(*changes, start=model_folder):
        given = [f"init_from={start}", f"data.train={data}", "lr=1e-4", *changes]
        return plan("tiny-sft", *given, gpu="h100")["memory"]

    sft, dpo = memory(), memory("objective=dpo")
    ids, mask = tokenizer.encode_chat(exchange(row["prompt"], row["chosen"]))
    assert dpo["activations"] / len(ids) == 2 * sft["activations"] / (len(ids) - 1)
    assert (dpo["logits"], dpo["reference"]) == (2 * sft["logits"], sft["weights"])
    assert "reference" not in sft | memory("objective=dpo", "lora.rank=2")
    assert memory("objective=reward")["logits"] == 0

    grpo = ["objective=grpo", "grpo.group_size=5", f"grpo.max_new_tokens={sum(mask)}"]
    judged = memory(*grpo, f"grpo.reward={tmp_path / 'judge'}")
    assert (judged["activations"], judged["logits"]) == (5 * sft["activations"], 5 * sft["logits"])
    assert judged["reward_model"] == sum(weight.nbytes for weight in judge.parameters())
    assert "reference" not in memory(*grpo, "grpo.reward=answer", "grpo.kl=0")
    with pytest.raises(CompanionError, match="is a reward model"):
        memory(start=tmp_path / "judge")


@pytest.mark.parametrize("trainer", ["companion", "transformers"])
def test_a_larger_tokenizer_adds_rows_and_shortens_the_data(tmp_path, model_folder, trainer):
    (data := tmp_path / "other.txt").write_text("кот и пёс спят дома " * 100, encoding="utf-8")
    extend(model_folder, Source([str(data)]), 5, tmp_path / "larger")
    given = [f"init_from={model_folder}", f"data.train={data}", f"trainer={trainer}"]
    before = plan("tiny", *given, gpu="t4")
    after = plan("tiny", *given, f"tokenizer={tmp_path / 'larger'}", gpu="t4")
    larger = load_model(tmp_path / "larger")
    assert after["parameters"] == sum(weight.numel() for weight in larger.parameters())
    assert after["disk"]["data"] < before["disk"]["data"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", ["lora.rank=8 lora.quantize=nf4", "objective=grpo grpo.reward=a.py:f"]
)
def test_no_cure_is_one_that_the_recipe_would_refuse(changes):
    for dim in (2048, 4096, 8192):
        given = ["215m-sft", f"model.dim={dim}", "lr=1e-4", *changes.split()]
        if cure := plan(*given, gpu="l4", nproc=4)["cure"]:
            assert plan(*given, *cure.split(), gpu="l4", nproc=4)["fits"]


def test_qlora_lowers_the_peak_on_a_gpu_and_not_on_a_cpu():
    def saving(**where):
        lora, qlora = (
            plan("83m", "devices=cpu", "lora.rank=8", *more, probe=False, **where)["memory"]
            for more in ([], ["lora.quantize=nf4"])
        )
        return lora["total"] - qlora["total"]

    assert saving(gpu="t4") > 0 > saving()


def test_grpos_time_is_said_to_be_unknown():
    found = plan("83m-sft", "objective=grpo", "grpo.reward=answer", gpu="h100")
    assert (found["seconds"], found["seconds_per_step"]) == (None, None)
    assert "The time is not estimated" in as_text(found)


@pytest.mark.slow
def test_the_probe_times_qlora_on_pairs(pair_file):
    changes = ["objective=dpo", "lora.rank=2", "lora.quantize=nf4", "lora.targets=layers.1.mlp"]
    changes += [f"data.val={pair_file}"]
    found = plan("tiny", *SMALL, f"data.train={pair_file}", "seq_len=80", "eval_every=3", *changes)
    assert all(seconds > 0 for seconds in found["seconds"].values()), found["notes"]
    assert f"{found['trained_parameters']:,} are trained" in as_text(found)
