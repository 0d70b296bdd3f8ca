import json
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from companion import device as devices
from companion.cli.planning import as_markdown
from companion.errors import CompanionError, TrainingFailed
from companion.recipe import load_recipe
from companion.recipe.reading import recipe_as_yaml
from companion.workflows import bench as choosing
from companion.workflows import bench as report
from companion.workflows import stopwatch as meters
from companion.workflows.bench import published_rate, time_ranks
from companion.workflows.plan.costs import MARGIN, memory
from companion.workflows.plan.machine import Machine
from companion.workflows.plan.shape import flops_per_token
from companion.workflows.stopwatch import Steps
from tests.helpers import SMALL, wait_until
from tests.model import own_code

CPU = torch.device("cpu")


def pretend(monkeypatch, kind, gib):
    monkeypatch.setattr("companion.workflows.plan.costs.has_fused_attention", lambda *_: True)
    machine = Machine(kind, torch.device(kind), 1, "float32", int(gib * 2**30))
    monkeypatch.setattr(choosing, "this_machine", lambda _, n: replace(machine, world_size=n))


@pytest.mark.slow
def test_two_real_processes_and_a_report_that_names_no_path(cli, tmp_path, monkeypatch):
    file = tmp_path / "private-name.yaml"
    file.write_text(recipe_as_yaml(load_recipe("tiny", SMALL)))
    monkeypatch.chdir(tmp_path)
    result = cli("bench", file, "--nproc=2", "--seconds=0.05", "--json")
    assert result.code == 0, result.err
    found = json.loads(result.out)

    alone = found["one_process"]
    assert (found["nproc"], found["backend"], found["batch_size"]) == (2, "ddp", 4)
    assert (alone["nproc"], alone["backend"], alone["batch_size"]) == (1, "single", 2)
    assert found["all_reduce"]["library"] == "gloo"
    assert found["peak_flops_per_s"] == found["matmul_flops_per_s"] > 0
    assert found["peak_memory"] > 50e6  # PyTorch alone takes more
    text = as_markdown(found)
    assert "| 2 (ddp) | 4 × 32 |" in text
    for private in ("private-name", tmp_path.name, sys.prefix):
        assert private not in text + result.out
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.slow
def test_a_readers_own_model_is_timed_and_counted(cli, tmp_path):
    file = own_code.write(tmp_path, own_code.WHOLE.replace("c.hidden_dim", "3 * c.hidden_dim"))
    given = [*SMALL, f"model.code={file}"]
    result = cli("bench", "tiny", *given, "--seconds=0.05", "--json")
    assert result.code == 0, result.err
    found = json.loads(result.out)
    model = Steps(load_recipe("tiny", given), CPU).backend.model
    assert found["parameters"] == sum(weight.numel() for weight in model.parameters())
    matrices = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    attention = 32 * model.config.n_layers * model.config.dim
    assert found["flops_per_token"] == 6 * (matrices + attention)
    assert "from code of its own" in as_markdown(found)
    assert tmp_path.name not in result.out


def test_the_figures_follow_from_what_the_ranks_measured(cli, monkeypatch):
    def measured(recipe, devices, *_):
        same = {"steps": 3, "backend": "any", "threads": 1}
        if len(devices) == 1:
            return [same | {"step_seconds": [1, 2, 8], "peak_memory": 1e9, "matmul_rate": 1e11}]
        reduced = {"library": "gloo", "bytes": 1e6, "seconds": 0.001, "bus_bytes_per_s": 1.5e9}
        same |= {"step_seconds": [2.5] * 3, "all_reduce": reduced}
        return [same | {"peak_memory": gb * 1e9} for gb in (2, 3, 2, 2)]

    pretend(monkeypatch, "cpu", 16)
    monkeypatch.setattr(report, "time_ranks", measured)
    text = cli("bench", "devices=cpu", "--nproc=4").out
    # A token of 83m costs 6 × 82.6 million FLOPs in matrices, and 28.3 million in attention.
    assert "| 1 (any) | 2 × 512 | 512 (128–1,024) | 268.2% | 1.00 GB |" in text
    assert "| 4 (any) | 8 × 512 | 1,638 (1,638–1,638) | 214.5% | 3.00 GB |" in text
    assert "80.0% of 4 times" in text
    assert "against the measured matmul rate of one process, 100.0 GFLOP/s" in text


@pytest.mark.parametrize("change", ["seed=0", "lora.rank=2", "activation_checkpointing=true"])
def test_mfu_counts_the_products_that_a_plain_step_needs(change):
    plain = [*SMALL, "tuned=false", "model.attention=plain", "model.dim=128", "seq_len=4"]
    _, job = choosing.choose("tiny", [*plain, change], 1)
    steps = Steps(job.recipe.model_copy(update={"activation_checkpointing": False}), CPU)
    with FlopCounterMode(display=False) as counter:
        steps.take(1)
    counted = counter.get_total_flops() / (job.recipe.batch_size * job.recipe.seq_len)
    # With LoRA, the first block's input needs no gradient, which the formula leaves in.
    assert flops_per_token(job.config, 4, job.weights) == pytest.approx(
        counted, rel=0.06 if "lora" in change else 0.01
    )


def test_timed_steps_update_every_weight():
    steps = Steps(load_recipe("tiny", SMALL), CPU)
    before = {name: weight.clone() for name, weight in steps.backend.weights.items()}
    steps.take(2)
    steps.take(5)  # past the recipe's last step
    [adamw] = steps.backend.optimizers
    for name, weight in steps.backend.weights.items():
        assert adamw.state[weight]["step"] == 7
        assert not torch.equal(weight, before[name])


@pytest.mark.parametrize(
    ("kind", "gib", "arguments", "nproc", "expected"),
    [
        ("cpu", 16, [None], 1, ("83m", 2, 2)),
        ("cpu", 16, [None, "batch_size=1"], 1, ("83m", 1, 1)),
        ("cpu", 16, [None, "batch_size=12"], 2, ("83m", 12, 2)),
        ("cpu", 16, [None, "micro_batch_size=3"], 2, ("83m", 6, 3)),
        ("cpu", 16, ["215m"], 2, ("215m", 8, 4)),
        ("cpu", 16, ["tiny"], 2, ("tiny", 16, 8)),
        ("cuda", 79, [None], 8, ("215m", 512, 64)),
    ],
)
def test_the_size_suits_the_device(monkeypatch, kind, gib, arguments, nproc, expected):
    pretend(monkeypatch, kind, gib)
    name, job = choosing.choose(arguments[0], arguments[1:], nproc)
    assert (name, job.recipe.batch_size, job.recipe.micro_batch_size) == expected


@pytest.mark.parametrize(("gib", "expected"), [(4, "83m"), (8, "83m"), (22, "215m")])
def test_a_small_gpu_gets_as_many_rows_as_fit(monkeypatch, gib, expected):
    pretend(monkeypatch, "cuda", gib)
    name, job = choosing.choose(None, [], 1)
    rows = job.recipe.micro_batch_size
    assert name == expected
    assert memory(job, rows)["total"] <= MARGIN * gib * 2**30 < memory(job, 2 * rows)["total"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["83n"], "Did you mean 83m?"),
        (["batchsize=2"], "Did you mean batch_size?"),
        (["tiny", "devices=0,999"], "asks for a GPU that PyTorch"),
        (["tiny", "devices=cpu", "batch_size=5", "--nproc=2"], "Try batch_size=6"),
        (["tiny", "devices=cpu", "batch_size=100000", "seq_len=100000"], "would run out of memory"),
        (["tiny", "objective=dpo"], "objective=pretrain and objective=sft"),
        (["tiny", "trainer=transformers"], "with trainer=companion"),
        (["tiny", "model.dim=30"], "must be a multiple of n_heads"),
        (["--seconds=0"], "must be above 0"),
        (["--seconds=nan"], "must be above 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, monkeypatch, arguments, message):
    monkeypatch.delattr(report, "time_ranks")
    result = cli("bench", *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_more_processes_than_gpus(cli, monkeypatch):
    monkeypatch.setattr(devices, "working_devices", lambda _: [torch.device("cuda", 0)])
    result = cli("bench", "--nproc=2")
    assert result.code == 2
    assert "2 processes need 2 GPUs, and there are 1" in result.err


def test_a_process_that_runs_out_of_memory_says_what_to_lower():
    recipe = load_recipe("tiny", [*SMALL, f"model.hidden_dim={2**50}"])  # beyond any address space
    with pytest.raises(CompanionError, match=r"ran out of memory\. Lower micro_batch_size"):
        time_ranks(recipe, [CPU], 1, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_a_killed_process_is_named_and_the_other_is_ended():
    earlier, ranks = set(psutil.Process().children()), []

    def kill_one():
        wait_until(lambda: len(set(psutil.Process().children()) - earlier) == 2)
        ranks[:] = set(psutil.Process().children()) - earlier
        ranks[0].kill()

    threading.Thread(target=kill_one).start()
    with pytest.raises(TrainingFailed, match=r"Process \d was ended by SIGKILL"):
        time_ranks(load_recipe("tiny", SMALL), [CPU, CPU], 600, 2)
    assert not any(rank.is_running() for rank in ranks)


def test_a_peak_outlasts_its_tensor_and_is_not_inherited():
    program = (
        "import torch; from companion.workflows.stopwatch import peak_memory as peak\n"
        "cpu = torch.device('cpu'); print(peak(cpu)); torch.ones(50_000_000); print(peak(cpu))"
    )
    torch.ones(150_000_000)  # this process's peak is now above any that the child reaches
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert after - before == pytest.approx(200e6, rel=0.15)


def test_the_matmul_rate_is_that_of_the_best_size(monkeypatch):
    taken = {256: 2**-6, 512: 2**-5, 1024: 1.0}  # the last is too slow for a larger to be tried
    monkeypatch.setattr(meters, "seconds", lambda product, _: taken[len(product.args[0])])
    assert meters.matmul_rate(CPU, torch.float32) == 2 * 512**3 / 2**-5


@pytest.mark.parametrize(
    ("name", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 PCIe", "bfloat16", None),
        ("NVIDIA A100-SXM4-40GB", "float32", 19.5),
        ("NVIDIA RTX A1000", "float32", None),
        ("Tesla T4", "float16", 65),
        ("Tesla T4", "bfloat16", None),
        ("NVIDIA GeForce RTX 4090", "bfloat16", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bfloat16", None),
        ("Radeon RX 7900 XTX", "bfloat16", 123),
        ("AMD Radeon Graphics", "float16", None),
    ],
)
def test_a_published_peak_is_used_only_for_that_very_gpu(name, dtype, teraflops):
    assert published_rate(name, dtype) == (teraflops and 1e12 * teraflops)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
def test_the_real_gpus():
    gpus = devices.pick_devices()
    found = report.bench(None, ["compile=false"], len(gpus), seconds=2)
    assert 0 < found["mfu"] < 1  # a clock that did not wait for the GPU would give more
    assert found["matmul_flops_per_s"] < 1.25 * found["peak_flops_per_s"]
    most = torch.cuda.get_device_properties(gpus[0]).total_memory
    assert 16 * found["parameters"] < found["peak_memory"] < most
    assert ("all_reduce" in found) == (len(gpus) > 1)
