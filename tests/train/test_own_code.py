"""What the reader writes is what trains: in `model.code`, or in `llama.py` itself."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
import transformers

import companion
from companion.errors import CompanionError
from companion.inference import Sampling, generate, load
from companion.model import load_model
from companion.model.folder import _read_weights, load_reward_model
from companion.run import RunFolder
from tests.helpers import (
    SMALL,
    assert_close,
    fine_tune,
    losses,
    metrics,
    rewound,
    save_base,
    train,
    train_arguments,
)
from tests.model import own_code
from tests.model.own_code import write
from tests.train.test_backends import SFT, on_two_ranks

TOKENS = torch.arange(40).view(2, 20)
GREEDY = Sampling(temperature=0, max_new_tokens=12)


def weights(out):
    """With any adapter merged in."""
    return _read_weights(out / "model", None)


def test_our_own_parts_in_a_file_give_our_own_run(tmp_path, text_file, capsys):
    file = write(tmp_path, "class Block(llama.Block): pass")
    theirs = train(tmp_path / "theirs", text_file, f"model.code={file}")
    assert "Code: Block" in capsys.readouterr().err
    assert losses(theirs) == losses(train(tmp_path / "ours", text_file))
    assert (tmp_path / "theirs" / "model_code.py").read_bytes() == file.read_bytes()
    assert not (tmp_path / "theirs" / "model" / "model_code.py").exists()


@pytest.mark.parametrize("name", ["CAPPED", "WHOLE", "WHOLE_WITH_GELU", "QK_NORM_AND_RELU2"])
def test_the_loss_is_that_of_the_files_own_logits(tmp_path, text_file, name):
    code = f"model.code={write(tmp_path, getattr(own_code, name).replace('30', '0.5'))}"
    tuned = train(tmp_path / "tuned", text_file, code, "optimizer=muon", "eval_every=6")
    plain = train(
        tmp_path / "plain",
        text_file,
        code,
        "optimizer=muon",
        "tuned=false",
        "activation_checkpointing=true",
    )
    assert_close(losses(tuned), losses(plain), 1e-5)
    assert losses(tuned) != losses(train(tmp_path / "ours", text_file, "optimizer=muon"))


def test_every_kind_of_weight_is_trained(tmp_path, text_file):
    source = """
class SwiGLU(llama.SwiGLU):
    def __init__(self, dim, hidden_dim):
        super().__init__(dim, hidden_dim)
        self.scalar, self.cube = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(1, 1, dim))

    def forward(self, x):
        return self.scalar * self.cube * super().forward(x)
"""
    code = f"model.code={write(tmp_path, source)}"
    train(tmp_path / "run", text_file, code, "optimizer=muon", "weight_decay=0")
    for name in ("scalar", "cube"):
        assert (weights(tmp_path / "run")[f"model.layers.0.mlp.{name}"] != 1).all()
    with pytest.raises(CompanionError, match=r"fsdp cannot shard a weight of shape \(\)"):
        train(tmp_path / "fsdp", text_file, code, "backend=fsdp")


@pytest.mark.parametrize("name", ["RENAMED", "WHOLE", "QK_NORM_AND_RELU2"])
def test_a_run_resumes_from_its_own_copy_and_refuses_an_edit(tmp_path, text_file, name):
    file = write(tmp_path, getattr(own_code, name))
    settings = [f"model.code={file}", "save_every=3"]
    train(tmp_path / "whole", text_file, *settings)
    out = rewound(tmp_path / "whole", tmp_path / "resumed", step=3)
    file.write_text(file.read_text() + "# edited")
    with pytest.raises(CompanionError, match=r"content of model\.code has changed"):
        train(out, text_file, *settings)
    file.unlink()
    train(out, text_file, *settings)
    assert_close(weights(out), weights(tmp_path / "whole"), 0)


@pytest.fixture(scope="module", params=["QK_NORM_AND_RELU2", "WHOLE_WITH_GELU"])
def pretrained(request, tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("own")
    file = write(folder, getattr(own_code, request.param))
    train(folder / "run", text_file, f"model.code={file}", "seq_len=64")
    file.unlink()
    return folder / "run"


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("objective", ["sft", "reward", "dpo", "grpo"])
def test_every_objective_goes_on_with_the_code(
    pretrained, tmp_path, chat_file, pair_file, reward_file, objective, lora
):
    settings = [f"objective={objective}", "steps=4", "save_every=2", *lora]
    if objective == "grpo":
        settings += [f"grpo.reward={reward_file}:spaces", "grpo.max_new_tokens=5"]
    data = pair_file if objective in ("reward", "dpo") else chat_file
    fine_tune(tmp_path / "run", pretrained, data, *settings)
    fine_tune(rewound(tmp_path / "run", tmp_path / "again", 2), pretrained, data, *settings)
    assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"), 0)

    reload = load_reward_model if objective == "reward" else load_model
    final, checkpoint = reload(tmp_path / "run"), reload(RunFolder(tmp_path / "run").checkpoint(4))
    assert_close(final(TOKENS), checkpoint(TOKENS), 1e-5)
    assert final.verdict.code.source == (pretrained / "model_code.py").read_bytes()
    before, after = weights(pretrained), weights(tmp_path / "run")
    assert any(not torch.equal(after[name], before[name]) for name in after.keys() & before) or (
        objective == "reward" and after["score.weight"].any()
    )


@pytest.mark.parametrize("name", ["RENAMED", "WHOLE"])
def test_an_adapter_on_the_readers_llama_is_one_that_peft_loads(
    tmp_path, tokenizer, chat_file, name
):
    base, out = save_base(tmp_path / "base", tokenizer), tmp_path / "run"
    code = f"model.code={write(tmp_path, getattr(own_code, name))}"
    theirs = fine_tune(out, base, chat_file, code, "lora.rank=2")
    ours = fine_tune(tmp_path / "ours", base, chat_file, "lora.rank=2")
    assert_close(losses(theirs)[0], losses(ours)[0], 1e-5)
    assert RunFolder(out).read_status()["token_rows"]
    judge = transformers.AutoModelForCausalLM.from_pretrained(base)
    judge = peft.PeftModel.from_pretrained(judge, out / "adapter")
    assert_close(judge(TOKENS).logits, load_model(out)(TOKENS), 1e-4)


def test_the_commands_use_a_model_that_was_trained_here(pretrained, tmp_path, cli, text_file):
    assert cli("generate", pretrained, "--max-new-tokens=4", "--beams=2").code == 0
    assert cli("generate", pretrained, "--max-new-tokens=4", "--dtype=int8").code == 0
    assert cli("eval", pretrained, "--text", text_file).code == 0
    assert cli("export", pretrained, "--out", tmp_path / "hf").code == 0
    assert_close(load_model(tmp_path / "hf")(TOKENS), load_model(pretrained)(TOKENS), 0)
    assert "--trust-code" in (tmp_path / "hf" / "README.md").read_text()
    refused = cli("export", pretrained, "--out", tmp_path / "model.gguf")
    assert refused.code == 2 and "llama.cpp cannot run its code" in refused.err

    (tmp_path / "zh.txt").write_text("你好，世界。今天天气很好。" * 20, encoding="utf-8")
    extend = ["tokenizer", "extend", pretrained, tmp_path / "zh.txt", "--new-tokens=5"]
    assert cli(*extend, "--out", tmp_path / "more").code == 0
    assert_close(
        load_model(tmp_path / "more")(TOKENS)[..., :300], load_model(pretrained)(TOKENS), 1e-5
    )
    with pytest.raises(CompanionError, match="needs trainer=companion"):
        fine_tune(tmp_path / "run", pretrained, text_file, "trainer=transformers")


def test_someone_elses_run_neither_loads_nor_resumes_without_trust(
    pretrained, tmp_path, cli, monkeypatch
):
    out = rewound(pretrained, tmp_path / "run", step=6)
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "another user"))
    resume = ["train", out / "recipe.yaml", "--out", out]
    for command in (["generate", out], resume):
        refused = cli(*command)
        assert refused.code == 2 and "--trust-code" in refused.err
    assert cli(*resume, "--trust-code").code == 0
    monkeypatch.delenv("COMPANION_TRUST_CODE")
    assert cli("generate", out, "--max-new-tokens=2").code == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("data.packing=true", "data.packing=true needs it to keep documents apart"),
        ("model.rope_scaling=dynamic model.rope_factor=2", "dynamic RoPE needs"),
        ("model.dropout=0.1", "takes no notice of model.dropout"),
        ("trainer=transformers", "model.code needs trainer=companion"),
    ],
)
def test_what_the_code_would_get_wrong_is_refused_before_there_is_a_folder(
    tmp_path, chat_file, change, reason
):
    code = f"model.code={write(tmp_path, own_code.WHOLE)}"
    with pytest.raises(CompanionError, match=reason):
        train(tmp_path / "run", chat_file, code, "objective=sft", *change.split())
    assert not (tmp_path / "run").exists()


def test_a_crash_during_the_run_shows_the_readers_line(tmp_path, text_file):
    source = own_code.CAPPED.replace("return", "assert len(inputs[0]) < 3\n        return")
    with pytest.raises(CompanionError, match=r"line 10, in Llama.forward:\n    assert len"):
        train(tmp_path / "run", text_file, f"model.code={write(tmp_path, source)}")


@pytest.mark.slow
def test_compiled_code_gives_its_plain_losses(tmp_path, text_file):
    code = f"model.code={write(tmp_path, own_code.NO_CACHE + own_code.RENAMED)}"
    compiled = train(tmp_path / "compiled", text_file, code, "compile=true")
    assert_close(losses(compiled), losses(train(tmp_path / "plain", text_file, code)), 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed, and so Linux")
@pytest.mark.parametrize("name", ["QK_NORM_AND_RELU2", "WHOLE_WITH_GELU"])
def test_two_ranks_give_one_processs_losses_and_resume_bit_for_bit(tmp_path, chat_file, name):
    own = [f"model.code={write(tmp_path, getattr(own_code, name))}", "steps=12"]
    backends = {"ddp": "backend=ddp", "fsdp": "backend=fsdp", "zero3": "zero_stage=3"}
    expected = losses(train(tmp_path / "one", chat_file, *SFT, *own))
    on_two_ranks(tmp_path, chat_file, {key: [*own, backends[key]] for key in backends})
    for key in backends:
        rewound(tmp_path / key, tmp_path / f"{key} again", step=8)
    on_two_ranks(tmp_path, chat_file, {f"{key} again": [*own, backends[key]] for key in backends})

    text = generate(*load(tmp_path / "one", "cpu"), "Once", GREEDY).text
    for key in backends:
        assert json.loads((tmp_path / key / "env.json").read_text())["world_size"] == 2
        assert_close(losses(metrics(tmp_path / key)), expected, 1e-5)
        assert_close(weights(tmp_path / f"{key} again"), weights(tmp_path / key), 0)
        assert generate(*load(tmp_path / key, "cpu"), "Once", GREEDY).text == text


# For each class of llama.py: a piece of its `forward`, and what a reader might write there.
EDITS = {
    "nothing": ("", ""),
    "RMSNorm": ("self.weight * unit.to(x.dtype)", "self.weight * unit.to(x.dtype).abs()"),
    "Attention": ("self.o_proj(heads.transpose", "-self.o_proj(heads.transpose"),
    "SwiGLU": ("F.silu(", "torch.tanh("),
    "Block": ("return x + self.dropout(self.mlp", "return x - self.dropout(self.mlp"),
    "Trunk": ("x = self.embed_tokens(tokens)", "x = -self.embed_tokens(tokens)"),
    "Llama": ("documents, cache))", "documents, cache)).roll(1, dims=-1)"),
}


@pytest.fixture(scope="module")
def after_an_edit(tmp_path_factory, text_file, model_folder):
    """The losses of `companion train tiny` and the text of `generate`, in an edited package."""
    done = {}

    def run(name):
        if name not in done:
            folder = tmp_path_factory.mktemp(name)
            shutil.copytree(Path(companion.__file__).parent, folder / "companion")
            file = folder / "companion" / "model" / "llama.py"
            file.write_text(file.read_text("utf-8").replace(*EDITS[name]), "utf-8")
            options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}
            program = [sys.executable, "-m", "companion"]
            subprocess.check_call([*program, *train_arguments("run", text_file)], **options)
            writing = ["generate", model_folder, "--temperature=0", "--max-new-tokens=12"]
            text = subprocess.check_output([*program, *writing], **options)
            done[name] = losses(metrics(folder / "run")), text
        return done[name]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", list(EDITS)[1:])
def test_an_edit_to_the_model_file_changes_the_loss_and_the_text(after_an_edit, name):
    (edited, text), (usual, usual_text) = after_an_edit(name), after_an_edit("nothing")
    assert max(abs(a - b) for a, b in zip(edited, usual, strict=True)) > 1e-4
    assert text != usual_text


THROWAWAY = """
from companion.train.objectives.next_token import NextToken


class Squared(NextToken):
    measures = ("plain",)

    def forward(self, batch):
        each = self.cross_entropy(self.policy, batch)
        self.measure(plain=each)
        return each.square().sum()
"""


@pytest.mark.slow
def test_a_new_objective_is_one_file_and_one_line(tmp_path, text_file):
    package = shutil.copytree(Path(companion.__file__).parent, tmp_path / "companion")
    (package / "train" / "objectives" / "squared.py").write_text(THROWAWAY)
    schema, table = package / "recipe" / "schema.py", "OBJECTIVES = {\n"
    line = '    "squared": Objective("squared:Squared", "Squared loss", "text"),\n'
    schema.write_text(schema.read_text("utf-8").replace(table, table + line), "utf-8")

    settings = ["tiny", *SMALL, f"data.train={text_file}", "objective=squared", "eval_every=3"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    for command in (
        ["plan", *settings, "--no-probe"],
        ["train", *settings, "--out", "run"],
        ["health", "run"],
        ["export", "run", "--out", "exported"],
    ):
        subprocess.check_call([sys.executable, "-m", "companion", *command], **options)
    first = metrics(tmp_path / "run")[1]
    assert first["loss"] == pytest.approx(first["plain"] ** 2, rel=0.05)
    assert "Squared loss" in (tmp_path / "exported" / "README.md").read_text()
