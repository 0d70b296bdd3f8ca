"""A reader's file takes the place of our parts, and is judged by what it computes."""

import json

import pytest
import torch
import transformers

from companion.errors import CompanionError
from companion.inference import Sampling, generate_batch, load
from companion.inference.choices import log_likelihoods
from companion.model import Llama, LlamaConfig, llama, load_model, save_model
from companion.model.code import read_code
from companion.model.trial import build
from companion.tokenizer import save_tokenizer
from tests.helpers import assert_close, random_llama
from tests.model import own_code
from tests.model.own_code import write

SHAPE = {"vocab_size": 97, "dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
TOKENS = torch.arange(40).view(2, 20)
LLAMAS = {
    "renamed": own_code.RENAMED,
    "whole": own_code.WHOLE,
    "a function": "def apply_rope(x, cos, sin):\n    return llama.apply_rope(x, cos, sin)",
    "attention": "def plain_attention(q, k, v, m):\n    return llama.plain_attention(q, k, v, m)",
    "a copy of ours": llama.__loader__.get_source(llama.__name__),
}
OTHERS = {
    "qk-norm": own_code.QK_NORM_AND_RELU2,
    "whole": own_code.WHOLE_WITH_GELU,
    "capped": own_code.CAPPED,
    "window": own_code.WINDOW.format(width=5),
    "no cache": own_code.NO_CACHE,
    "eps": own_code.RENAMED.replace("self.eps)", "1e-6)"),
    "clamped in place": own_code.CAPPED.replace(
        "30 * torch.tanh(super().forward(*inputs) / 30)", "super().forward(*inputs).clamp_(-9, 9)"
    ),
}


def built(folder, source, **changes):
    config = LlamaConfig(**SHAPE | {"max_seq_len": 64} | changes)
    model = build(config, read_code(write(folder, source))).eval()
    for weight in model.parameters():
        weight.data.normal_(weight.ndim == 1, 0.2)
    return model


@pytest.mark.parametrize("name", LLAMAS)
def test_a_llama_is_saved_as_a_stock_one_and_takes_stock_weights(tmp_path, name):
    model = built(tmp_path, LLAMAS[name])
    save_model(model, tmp_path / "saved")
    assert {file.name for file in (tmp_path / "saved").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    judge = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(judge(TOKENS).logits, model(TOKENS), 1e-4)

    save_model(stock := random_llama(), tmp_path / "stock")
    theirs = load_model(tmp_path / "stock", code=tmp_path / "mine.py")
    assert type(theirs) is type(model)
    assert_close(theirs(TOKENS), stock(TOKENS), 1e-4)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_model_loads_only_with_its_code(tmp_path, name):
    model, folder = built(tmp_path, OTHERS[name]), tmp_path / "saved"
    save_model(model, folder)
    assert_close(load_model(folder, trust_code=True)(TOKENS), model(TOKENS), 0)
    with pytest.raises(ValueError, match="companion_own_code"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(OSError, match="no file named"):
        transformers.LlamaForCausalLM.from_pretrained(folder)
    (folder / "model_code.py").unlink()
    with pytest.raises(CompanionError, match=r"model_code\.py, and there is no such file"):
        load_model(folder, trust_code=True)


@pytest.mark.parametrize(("width", "is_llama"), [(700, False), (900, True)])
def test_a_window_counts_if_the_context_is_longer_than_it(tmp_path, width, is_llama):
    model = built(tmp_path, own_code.WINDOW.format(width=width), max_seq_len=900)
    assert model.verdict.is_llama is is_llama


def test_a_wide_model_is_tried_narrow_unless_its_sizes_are_written_in(tmp_path):
    wide = {"dim": 480, "n_layers": 2, "hidden_dim": 64}
    assert built(tmp_path, own_code.RENAMED, **wide).verdict.is_llama
    assert built(
        tmp_path, own_code.RENAMED.replace("ones(dim)", "ones(480)"), **wide
    ).verdict.is_llama


@pytest.mark.parametrize("name", OTHERS)
def test_it_writes_and_scores_as_its_whole_forward_pass_does(tmp_path, tokenizer, name):
    model, folder = built(tmp_path, OTHERS[name], vocab_size=400), tmp_path / "saved"
    assert model.verdict.takes_cache == (name not in ("whole", "no cache"))
    save_model(model, folder)
    save_tokenizer(tokenizer, folder)
    loaded, _ = load(folder, "cpu", trust_code=True)

    prompts = ["Once upon a time there was a little", "A"]
    written = generate_batch(loaded, tokenizer, prompts, Sampling(temperature=0, max_new_tokens=9))
    for prompt, completion in zip(prompts, written, strict=True):
        ids = tokenizer.prefix_ids + tokenizer.encode(prompt) + completion.token_ids
        best = model(torch.tensor([ids]))[0, :-1].argmax(dim=-1).tolist()
        assert best[-len(completion.token_ids) :] == completion.token_ids

    pairs = [([1, 2, 3, 4, 5, 6, 7, 8, 9], [10, 11]), ([1, 2, 7], [3, 4, 5, 6, 7, 8, 9])]
    for (prompt, ending), score in zip(pairs, log_likelihoods(loaded, pairs), strict=True):
        log_p = model(torch.tensor([prompt + ending]))[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
        assert score == pytest.approx(log_p[range(len(ending)), ending].sum().item(), abs=1e-3)


def test_a_class_derived_from_ours_uses_the_files_other_parts_and_ours_stay_ours(tmp_path):
    source = "from companion.model import Llama as Base\nclass Llama(Base): pass\n"
    model = built(tmp_path, source + own_code.RENAMED)
    assert hasattr(model.model.layers[0].mlp, "w1") and hasattr(model.model.norm, "gain")
    assert type(Llama(model.config).model.layers[0].mlp) is llama.SwiGLU


def test_the_trial_leaves_the_random_numbers_alone(tmp_path):
    config, code = LlamaConfig(**SHAPE), read_code(write(tmp_path, LLAMAS["a function"]))
    torch.manual_seed(3)
    theirs = build(config, code)
    torch.manual_seed(3)
    assert_close(theirs.state_dict(), Llama(config).state_dict(), 0)


MLP = "class SwiGLU(llama.SwiGLU):\n    def forward(self, x):\n        {}\n"
REFUSED = {
    MLP.format("wide = self.up_proj(x)\n        return wide + x"): (
        r"(?s)mine.py, line 10, in SwiGLU.forward:\n    return wide \+ x\nRuntimeError.*"
        r"x is \(2, 24, 48\), wide is \(2, 24, 128\)"
    ),
    MLP.format(
        "return self.up_proj(x)"
    ): r"line 9, in SwiGLU.forward, returned the shape \(2, 24, 128",
    MLP.format("super().forward(x)"): "line 9, in SwiGLU.forward, returned None",
    MLP.format("return self.down_proj(self.up_proj(x))"): r"no gradient.*0\.mlp\.gate_proj\.weight",
    MLP.format("return super().forward(x).detach()"): "no gradient",
    MLP.format("return super().forward(x - x.mean(dim=1, keepdim=True))"): "sees the future",
    MLP.format("return F.dropout(super().forward(x))"): "random in eval mode",
    MLP.format("return super().forward(x).log()"): "NaN",
    "def fused_attention(q, k, v):\n    return F.scaled_dot_product_attention(q, k, v)": (
        "sees the future"
    ),
    "class Llama(llama.Llama):\n    def forward(self, x):\n        return super().forward(x), 0": (
        r"should return logits of shape \(2, 24, 97\).*It returns tuple"
    ),
    "class MySwiGLU(llama.SwiGLU): pass": "replaces nothing.*RMSNorm, rope_angles",
    "from companion.model.llama import SwiGLU": "replaces nothing",
    "def plain_attention(): pass\nfused_attention = None": "fused_attention should be a function",
    "class SwiGLU: pass": "SwiGLU should be a subclass of nn.Module",
    "def f(:": "mine.py, line 7",
    "import absent_library": r"(?s)line 7.*No module named 'absent_library'",
}


@pytest.mark.parametrize("source", REFUSED, ids=range(len(REFUSED)))
def test_a_mistake_is_named(tmp_path, source):
    with pytest.raises(CompanionError, match=REFUSED[source]):
        built(tmp_path, source)


def test_a_file_whose_only_part_is_never_called_is_refused(tmp_path):
    source = "def fused_attention(*inputs):\n    return llama.fused_attention(*inputs)"
    with pytest.raises(CompanionError, match="never uses its fused_attention"):
        built(tmp_path, source, attention="plain")


def test_a_file_that_needs_its_neighbour_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path, own_code.RENAMED, "my_parts.py")
    with pytest.raises(CompanionError, match=r"imports my_parts\.py from beside it"):
        built(tmp_path, "from my_parts import SwiGLU")


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "crlf"])
def test_a_file_from_windows_is_the_same_file(tmp_path, saved_as):
    file = write(tmp_path, "# 我的\n" + own_code.RENAMED)
    text = file.read_bytes()
    file.write_bytes(text.replace(b"\n", b"\r\n") if saved_as == "crlf" else b"\xef\xbb\xbf" + text)
    assert build(LlamaConfig(**SHAPE), read_code(file)).verdict.is_llama


def test_a_strangers_code_runs_only_on_trust(tmp_path, tokenizer, cli, text_file):
    folder, sign = tmp_path / "theirs", tmp_path / "ran"
    save_model(built(tmp_path, own_code.CAPPED, vocab_size=400), folder)
    save_tokenizer(tokenizer, folder)
    with (folder / "model_code.py").open("a") as file:
        file.write(f"open({json.dumps(str(sign))}, 'w').close()\n")
    start = ["tiny", f"init_from={folder}", f"data.train={text_file}", "seq_len=16", "steps=1"]
    commands = [
        ["generate", folder],
        ["chat", folder],
        ["eval", folder, "--text", text_file],
        ["export", folder, "--out", tmp_path / "export"],
        ["prepare", *start],
        ["train", *start, "--out", tmp_path / "run"],
        ["train", "tiny", f"model.code={folder / 'model_code.py'}", "--out", tmp_path / "run"],
    ]
    for command in commands:
        refused = cli(*command)
        assert refused.code == 2 and "--trust-code" in refused.err and not sign.exists(), command
    assert cli("generate", folder, "--trust-code", "--max-new-tokens=2").code == 0 and sign.exists()


def test_a_bug_in_a_huge_model_is_found_in_one_block_with_its_real_shapes(tmp_path):
    code = read_code(write(tmp_path, MLP.format("return self.up_proj(x) + x")))
    config = LlamaConfig(**SHAPE | {"dim": 1024, "n_layers": 1000})
    with pytest.raises(CompanionError, match=r"x is \(2, 24, 1024\)"):
        build(config, code)
