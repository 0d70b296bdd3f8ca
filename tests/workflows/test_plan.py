import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import measure
from companion.data.streamed import HubDataset
from companion.device import autocast
from companion.files import read_json, write_json
from companion.model import Llama, LlamaConfig
from companion.model.reward import RewardModel
from companion.processes import Outcome
from companion.recipe import load_recipe
from companion.train.optimizers import make_optimizers
from companion.train.starting_model import adapt
from companion.workflows import stopwatch
from companion.workflows.plan import GPUS, as_text, costs, machine, make_job, plan
from companion.workflows.plan.costs import attention_is_fused, block_activations
from companion.workflows.plan.machine import find_gpu
from companion.workflows.plan.shape import count_parameters, flops_per_token
from tests.helpers import COMPANION, SMALL, steps_taken, train

ODD = ["model.dim=48", "model.n_heads=4", "model.n_kv_heads=2", "model.hidden_dim=80", "seq_len=24"]
HEADS_OF_50 = ["model.dim=200", "model.n_heads=4", "model.n_kv_heads=4"]
QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
shapes = st.builds(
    LlamaConfig,
    vocab_size=st.integers(5, 50),
    dim=st.integers(4, 20),
    n_layers=st.integers(1, 3),
    n_heads=st.just(6),
    n_kv_heads=st.sampled_from([1, 2, 3, 6]),
    head_dim=st.sampled_from([2, 4]),
    hidden_dim=st.integers(3, 30),
    tie_embeddings=st.booleans(),
    attention=st.just("plain"),
)


@pytest.fixture(autouse=True)
def _the_hub_is_never_read(monkeypatch):
    monkeypatch.setattr(HubDataset, "records", lambda *_: pytest.fail("plan read the hub"))


def job_for(*overrides):
    return make_job(load_recipe("83m", ["devices=cpu", *overrides]), None, None)[0]


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@settings(max_examples=10)
@given(shapes)
def test_parameters_and_flops_are_pytorchs_own_counts(config):
    model, length = Llama(config), 7
    assert count_parameters(config) == sum(weight.numel() for weight in model.parameters())
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, length, dtype=torch.long)).sum().backward()
    masked_half = 6 * length * config.n_layers * config.n_heads * config.head_dim
    assert counter.get_total_flops() == length * (flops_per_token(config, length) + masked_half)


@pytest.mark.parametrize(
    "change",
    [
        "seed=0",
        "tuned=false",
        "model.attention=plain",
        "model.dropout=0.1",
        "objective=sft data.packing=true",
        "freeze_except=embed_tokens",
        "freeze_except=embed_tokens,k_proj,down_proj,input_layernorm",
        "lora.rank=8",
        "lora.rank=8 lora.targets=q_proj,v_proj",
        "lora.rank=8 lora.dropout=0.1",
    ],
)
@pytest.mark.parametrize("precision", ["float32", "autocast", "16-bit weights"])
def test_activations_are_what_autograd_saves(change, precision):
    dtype = "float32" if precision == "float32" else "bfloat16"
    backend = "fsdp" if precision == "16-bit weights" else "auto"
    job = job_for(*ODD, "model.n_layers=1", *change.split(), f"dtype={dtype}", f"backend={backend}")

    def saved(layers, rows):
        model, kept = Llama(replace(job.config, n_layers=layers, vocab_size=9)), {}
        adapt(model, job.recipe)
        model.model.embed_tokens.requires_grad_(True)  # so the first block is like any other
        documents = torch.zeros(rows, 24) if job.recipe.data.packing else None
        model.to(torch.bfloat16 if precision == "16-bit weights" else torch.float32)

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        casting = torch.bfloat16 if precision == "autocast" else torch.float32
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):  # noqa: SIM117
            with autocast(torch.device("cpu"), casting):
                model.model(torch.zeros(rows, 24, dtype=torch.long), None, documents)
        return sum(kept.values())

    one_row_of_one_block = saved(2, 2) - saved(1, 2) - saved(2, 1) + saved(1, 1)
    # With dropout, the CPU's 16-bit attention works in float32, which a GPU's does not.
    tolerance = 0.2 if "model.dropout" in change and dtype == "bfloat16" else 0.02
    planned = block_activations(job, 24, job.weights.blocks[0])
    assert 24 * planned == pytest.approx(one_row_of_one_block, rel=tolerance)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    "trained",
    [
        "seed=0",
        "freeze_except=layers.1,norm",
        "lora.rank=2 lora.targets=layers.0.mlp,q_proj",
        "lora.rank=2 lora.quantize=nf4",
        "objective=reward model.tie_embeddings=false lora.rank=2",
    ],
)
def test_lasting_memory_is_what_a_step_leaves(optimizer, trained):
    changes = [*ODD, "model.n_layers=2", "model.vocab_size=300", f"optimizer={optimizer}"]
    changes += trained.split()
    job, planned = job_for(*changes), plan("83m", *changes, gpu="h100")["memory"]
    model = Llama(job.config)
    model = RewardModel(model, 1) if job.recipe.objective == "reward" else model
    adapt(model, job.recipe)
    model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizers = make_optimizers(trained, job.recipe)
    for each in optimizers:
        each.step()
    state = [
        t for each in optimizers for own in each.state.values() for t in own.values() if t.ndim
    ]
    assert planned["weights"] == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert planned["gradients"] == sum(gradient.nbytes for gradient in gradients)
    assert planned["optimizer"] == sum(tensor.nbytes for tensor in state)


@pytest.mark.parametrize(
    ("change", "gigabytes"),  # Rajbhandari and others (2019), figure 1: 7.5 billion on 64 GPUs
    [("backend=ddp", 120), ("zero_stage=1", 31.4), ("zero_stage=2", 16.6), ("zero_stage=3", 1.88)],
)
def test_sharding_gives_the_zero_papers_figures(tmp_path, change, gigabytes):
    write_json(tmp_path / "paper.json", {})  # DeepSpeed's own default sums in 16 bits
    as_there = [f"deepspeed_config={tmp_path / 'paper.json'}"] if "zero" in change else []
    found = plan("215m", change, *as_there, gpu="a100-80gb", nproc=64)
    lasting = sum(found["memory"][kind] for kind in ("weights", "gradients", "optimizer"))
    assert 7.5 * lasting / found["parameters"] == pytest.approx(gigabytes, rel=0.005)


def test_offloading_and_a_deepspeed_file_are_followed(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    write_json(tmp_path / "ds.json", {"zero_optimization": zero})
    found = plan("83m", deepspeed_config=tmp_path / "ds.json", gpu="mi210", nproc=2)
    assert (found["zero_stage"], found["memory"]["optimizer"]) == (3, 0)
    assert found["host_memory"] == 12 * 82_594_560 / 2


@settings(max_examples=25)
@given(st.sampled_from(list(GPUS)), st.sampled_from([1, 3, 8]), st.sampled_from([1024, 2048, 4096]))
def test_the_largest_micro_batch_is_the_largest_and_a_cure_cures(gpu, nproc, dim):
    def planned(*more):
        big = [f"model.dim={dim}", "seq_len=2048", "micro_batch_size=null"]
        return plan("215m", *big, *more, gpu=gpu, nproc=nproc)

    found = planned()
    assert not found["fits"] or found["memory"]["total"] < found["available_memory"]
    if largest := found["largest_micro_batch_size"]:
        assert planned(f"micro_batch_size={largest}")["fits"]
    if not found["fits"]:
        assert not planned(f"batch_size={nproc * (largest + 1)}")["fits"]
    if found["cure"]:
        assert planned(*found["cure"].split())["fits"]


@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_steps_parameters_and_disk_match_a_real_run(objective, text_file, chat_file, tmp_path):
    data = chat_file if objective == "sft" else text_file
    changes = [f"objective={objective}", "batch_size=16", "steps=null", "epochs=0.9"]
    changes += ["model.dim=64", "save_every=2", "keep_checkpoints=99"]
    changes += ["data.max_tokens=3000"] * (objective == "pretrain")
    found = plan("tiny", *SMALL, f"data.train={data}", *changes, probe=False)
    train(tmp_path, data, *changes)
    assert found["steps"] == steps_taken(tmp_path)
    assert found["parameters"] == read_json(tmp_path / "env.json")["parameters"]
    for part in ("checkpoints", "model"):
        assert found["disk"][part] == pytest.approx(bytes_in(tmp_path / part), rel=0.05)
    packed = Path(read_json(tmp_path / "data.json")["train"]["packed"])
    assert found["disk"]["data"] == pytest.approx(bytes_in(packed), rel=0.1)


def test_a_hub_corpus_is_sized_by_max_tokens_or_not_at_all():
    found = plan("83m", gpu="t4")
    assert found["steps"] == 7630
    assert "was not read" in found["notes"][0]
    endless = plan("83m", "data.max_tokens=null", gpu="t4")
    assert (endless["steps"], endless["seconds"]) == (None, None)
    assert "A step takes" in as_text(endless)
    assert "set data.max_tokens" in as_text(endless)


def test_what_does_not_fit_is_never_run(monkeypatch, tmp_path):
    monkeypatch.setattr(stopwatch, "call", lambda *_, **__: pytest.fail("it was probed"))
    (tmp_path / "memory.max").write_text("900000000\n")
    monkeypatch.setattr(machine, "CONTAINER_LIMITS", [tmp_path / "memory.max"])
    found = plan("83m", devices="cpu")
    assert found["available_memory"] <= 900_000_000
    assert (found["fits"], found["cure"], found["seconds"]) == (False, None, None)
    assert "does NOT fit" in as_text(found)


def test_a_probe_that_dies_costs_only_the_time(monkeypatch):
    died = Outcome(failure="RuntimeError: invalid device function")
    monkeypatch.setattr(stopwatch, "call", lambda *_, **__: died)
    found = plan("83m", *ODD, devices="cpu")
    assert found["fits"]
    assert found["seconds"] is None
    assert "invalid device function" in as_text(found)


def test_a_named_gpu_is_marked_as_an_estimate(cli):
    assert cli("plan", "83m", "--gpu", "Radeon RX 7900 XTX").out.startswith("ESTIMATE")
    found = json.loads(cli("plan", "83m", "--gpu", "T4", "--nproc", 2, "--json").out)
    assert (found["estimate"], found["dtype"], found["backend"]) == (True, "float16", "ddp")
    assert found["parameters"] == 82_594_560
    assert "ESTIMATE" not in cli("plan", "83m", "devices=cpu", "--no-probe").out


def test_gpu_figures_agree_with_the_data_sheets_that_pytorch_quotes():
    sheets = pytest.importorskip("torch._inductor.analysis.device_info")._device_mapping
    # NVIDIA has given its newer rates for sparse matrices, which doubles them.
    known = [("a100-80gb", "NVIDIA A100", 1), ("h100", "NVIDIA H100", 2), ("l4", "NVIDIA L4", 2)]
    known += [("mi210", "AMD MI210X", 1), ("mi300x", "AMD MI300X", 1), ("mi350x", "AMD MI350X", 1)]
    for key, name, sparsity in known:
        if sheet := sheets.get(name):
            quoted = (sheet.tops[torch.bfloat16] / sparsity, sheet.tops[torch.float32])
            assert (GPUS[key].tflops_16, GPUS[key].tflops_32) == pytest.approx(quoted, rel=0.005)
    assert all(find_gpu(key) is find_gpu(gpu.title) is gpu for key, gpu in GPUS.items())


def test_another_architecture_is_sized_from_its_config_or_refused(cli, tmp_path):
    write_json(tmp_path / "config.json", QWEN)
    arguments = ["plan", "83m", "trainer=transformers", f"model.config={tmp_path}", "--gpu", "h100"]
    found = json.loads(cli(*arguments, "--json").out)
    assert found["parameters"] == pytest.approx(1_543_714_304, rel=1e-4)  # Qwen2.5-1.5B's
    write_json(tmp_path / "config.json", {"model_type": "gpt2", "n_embd": 768})
    refused = cli(*arguments)
    assert refused.code == 2
    assert "is a gpt2 model" in refused.err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["83m", "--gpu", "voodoo"], "rx-7900-xtx"),
        (["83m", "--gpu", ""], "no figures"),
        (["83m", "dtype=bfloat16", "--gpu", "t4"], "no bfloat16"),
        (["83m", "batch_size=2", "--gpu", "t4", "--nproc", 4], "batch_size=2"),
        (["83m", "deepspeed_config=absent.json", "--gpu", "t4"], "is not a file"),
        (["83m", "stpes=3"], "Did you mean steps"),
        (["tiny", "data.train=absent.txt"], "no data at"),
        (["tiny", "data.train=TEXT", "seq_len=100000"], "lower seq_len"),
        (["tiny-sft", "data.train=TEXT"], "objective=pretrain"),
    ],
)
def test_mistakes_are_explained(cli, text_file, arguments, says):
    outcome = cli("plan", *(str(word).replace("TEXT", str(text_file)) for word in arguments))
    assert (outcome.code, outcome.out) == (2, "")
    assert says in outcome.err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the overhead is fitted to Linux")
@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="and to the CPU build")
def test_a_real_process_peaks_where_the_plan_says(text_file, tmp_path):
    changes = [f"data.train={text_file}", "devices=cpu", "model.dim=256", "model.n_layers=4"]
    changes += ["steps=3", "batch_size=16", "micro_batch_size=8", "eval_every=3"]
    found = plan("tiny", *changes)
    assert all(seconds > 0 for seconds in found["seconds"].values())
    assert found["seconds"]["steps"] == pytest.approx(3 * found["seconds_per_step"])
    real = measure([*COMPANION, "train", "tiny", *changes, "--out", str(tmp_path)], os.environ)
    assert found["memory"]["total"] == pytest.approx(real.peak, rel=0.2)


def test_the_books_table_of_gpus_is_the_packages():
    page = (Path(__file__).parents[2] / "book" / "planning.md").read_text(encoding="utf-8")
    for key, gpu in GPUS.items():
        assert (
            f"| `{key}` | {gpu.gib} | {gpu.tflops_16} | {gpu.tflops_32} | {gpu.gb_per_s} |" in page
        )


@pytest.mark.parametrize(("stage", "shares"), [(1, 1), (2, 4), (3, 4)])
def test_deepspeeds_gradients_are_counted_in_float32(stage, shares):
    found = plan("215m", zero_stage=stage, gpu="a100-80gb", nproc=4)
    assert found["memory"]["gradients"] == 4 * found["parameters"] / shares


@pytest.mark.parametrize(
    ("gpu", "changes", "fused"),
    [
        ("rx-6950-xt", [], False),
        ("rx-7900-xtx", [], True),
        ("t4", [], True),
        ("t4", HEADS_OF_50, False),
        ("h100", HEADS_OF_50, True),
        (
            "h100",
            [*HEADS_OF_50, "dtype=float32"],
            False,
        ),
    ],
)
def test_a_named_gpu_keeps_every_score_where_it_has_no_kernel(gpu, changes, fused):
    found = plan("83m", *changes, gpu=gpu)
    plain = plan("83m", *changes, "model.attention=plain", gpu=gpu)
    assert (found["memory"]["activations"] < plain["memory"]["activations"]) == fused
    assert ("no fused attention" in as_text(found)) != fused


@pytest.mark.parametrize(("dropout", "fused"), [(0, True), (0.1, False)])
def test_the_present_gpu_is_asked_whether_it_has_a_kernel(monkeypatch, dropout, fused):
    """The CPU answers for it. Its own fused kernel cannot do dropout."""
    cpu, ask = torch.device("cpu"), machine.has_fused_attention
    monkeypatch.setattr(costs, "has_fused_attention", lambda _, *rest: ask(cpu, *rest))
    job = job_for(f"model.dropout={dropout}")
    job = replace(job, machine=replace(job.machine, device=torch.device("cuda")))
    assert attention_is_fused(job) == fused
