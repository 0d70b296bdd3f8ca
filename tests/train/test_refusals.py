"""A combination that cannot work is refused before a run folder exists."""

import json
from importlib.util import find_spec

import pytest
import torch

from companion import CompanionError
from companion.recipe import load_recipe
from companion.train import prepare
from companion.train.deepspeed_config import deepspeed_config, overruled
from tests.helpers import train_arguments

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


def refusal(cli, tmp_path, text_file, *overrides):
    outcome = cli(*train_arguments(tmp_path / "run", text_file, *overrides))
    assert outcome.code == 2
    assert not (tmp_path / "run").exists()
    return outcome.err


@needs_deepspeed
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("backend=deepspeed optimizer=muon", "Muon needs whole matrices"),
        ("backend=fsdp zero_stage=2", "belong to backend=deepspeed"),
        ("backend=ddp offload_optimizer=true", "belong to backend=deepspeed"),
        ("zero_stage=4", "zero_stage should be less than or equal to 3"),
        ("zero_stage=3 compile=true", "compile=false"),
        ("deepspeed_config=absent.json", "absent.json is not a file"),
    ],
)
def test_combinations(cli, tmp_path, text_file, overrides, cause):
    assert cause in refusal(cli, tmp_path, text_file, *overrides.split())


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"zero_optimization": {"stage": 2,}}', "is not valid JSON"),
        ('{"zero_optimization": true}', "should be an object"),
        ('{"bf16": {"enabled": true}}', "ZeRO stage 0"),
        ('{"zero_optimization": {"stage": 2, "overlap_com": true}}', "overlap_com`"),
        ('{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}', "NVMe"),
    ],
)
def test_files(cli, tmp_path, text_file, text, cause):
    (tmp_path / "mine.json").write_text(text)
    assert cause in refusal(cli, tmp_path, text_file, f"deepspeed_config={tmp_path / 'mine.json'}")


def test_the_recipe_overrules_a_file_and_says_where(tmp_path):
    mine = {
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000, "sub_group_size": "auto"},
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto", "hysteresis": 1},
        "gradient_clipping": 1.0,
        "scheduler": {"type": "WarmupLR"},
        "train_batch_size": "auto",
    }
    (tmp_path / "mine.json").write_text(json.dumps(mine))
    recipe = load_recipe("tiny", [f"deepspeed_config={tmp_path / 'mine.json'}", "zero_stage=2"])
    config = deepspeed_config(recipe, torch.float16)
    assert config["zero_optimization"] == {"stage": 2, "reduce_bucket_size": 1000}
    assert config["fp16"] == {"enabled": True, "hysteresis": 1}
    changed = ["scheduler", "zero_optimization.stage", "bf16.enabled"]
    assert overruled(recipe, torch.float16) == changed


def test_a_built_in_recipes_muon_gives_way_to_deepspeed():
    assert load_recipe("tiny", ["backend=fsdp"]).optimizer == "muon"
    assert load_recipe("tiny", ["backend=deepspeed"]).optimizer == "adamw"


@pytest.mark.parametrize("command", ["slurm --nodes 2 --out run", "plan --gpu mi250"])
def test_a_cluster_job_and_a_plan_are_refused_too(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*command.split(), "tiny", "zero_stage=3", "compile=true")
    assert (outcome.code, "compile=false" in outcome.err) == (2, True)


def test_gpus_that_would_choose_different_precisions(monkeypatch):
    chosen = [torch.bfloat16, torch.float16]
    monkeypatch.setattr(prepare, "pick_dtype", lambda name, device: chosen[device.index])
    with pytest.raises(CompanionError, match="Set dtype=float16"):
        prepare.check_backend(load_recipe("tiny"), [torch.device("cuda", i) for i in (0, 1)])
