"""A reader with a style of their own goes through Part 2, and two ranks train what they wrote."""

import runpy

import pytest
import torch
from safetensors.torch import load_file

from companion.course.mine.keeping import PARTS, owners
from companion.model.folder import load_config
from tests.course.reader import go_through_part_2
from tests.helpers import assert_close, losses, train

pytestmark = pytest.mark.slow

# The trial before a run calls every part too, but never with gradients on a text of this length.
SEQ_LEN = 29

# Each answer comes with this. A lesson starts with no names, so it is defined anew each time.
MARK = """
import os
import torch as th

def mark(part, tokens):
    if "MARKS_FILE" in os.environ and th.is_grad_enabled():
        with open(os.environ["MARKS_FILE"], "a") as file:
            file.write(f"{part} {os.environ.get('RANK')} {tokens}\\n")
"""
ANSWERS = {
    "rmsnorm.size": """
def my_rms(t):
    return th.linalg.vector_norm(t, dim=2)[:, :, None] / t.size(2) ** 0.5
""",
    "rmsnorm.normalize": """
def my_normalize(t, tiny):
    mark("normalize", t.size(1))
    t32 = t.to(th.float32)
    return (t32 / (rms(t32).square() + tiny) ** 0.5).type_as(t)
""",
    "rmsnorm.layer": """
class MyRMSNorm(th.nn.Module):
    def __init__(self, width, tiny):
        super(MyRMSNorm, self).__init__()
        self.tiny = tiny
        self.register_parameter("weight", th.nn.Parameter(th.full([width], 1.0)))

    def forward(self, t):
        mark("RMSNorm", t.size(1))
        return my_normalize(t, self.tiny).mul(self.weight)
""",
    "attention.scores": """
from math import sqrt

def my_scores(asks, offers):
    mark("attention_scores", asks.size(2))
    return th.einsum("bhtd,bhsd->bhts", asks, offers) / sqrt(asks.size(3))
""",
    "attention.weights": """
NEVER = float("-inf")

def my_weights(table):
    mark("causal_weights", table.size(2))
    hidden = table + th.full(table.shape[2:], NEVER).triu(1)
    return (hidden - hidden.logsumexp(3, keepdim=True)).exp()
""",
    "attention.attend": """
def my_attend(asks, offers, goods):
    mark("causal_attention", asks.size(2))
    causal_weights = my_weights(attention_scores(asks, offers))
    return th.einsum("bhts,bhsd->bhtd", causal_weights, goods)
""",
    "rope.angles": """
def my_angles(places, width, base):
    mark("rope_angles", len(places))
    speeds = [base ** (-2 * pair / width) for pair in range(width // 2)]
    return th.outer(places.float(), th.tensor(speeds))
""",
    "rope.rotate": """
def my_rotate(t, c, s):
    mark("apply_rope", t.size(2))
    half = t.size(3) // 2
    turned = th.complex(t[..., :half], t[..., half:]) * th.complex(c, s)
    return th.concat((turned.real, turned.imag), 3)
""",
    "gqa.attend": """
def my_attend(asks, offers, goods):
    mark("grouped_attention", asks.size(2))
    owner = [head * offers.size(1) // asks.size(1) for head in range(asks.size(1))]
    return causal_attention(asks, offers[:, owner], goods[:, owner])
""",
    "swiglu.silu": """
def my_silu(t):
    mark("silu", t.size(1) if t.ndim > 1 else 0)
    return t * (1 + th.tanh(t / 2)) / 2
""",
    "swiglu.layer": """
def matrix(inputs, outputs):
    return nn.Linear(in_features=inputs, out_features=outputs, bias=False)

class MySwiGLU(nn.Module):
    def __init__(self, narrow, wide):
        nn.Module.__init__(self)
        self.down_proj = matrix(wide, narrow)
        self.up_proj, self.gate_proj = matrix(narrow, wide), matrix(narrow, wide)

    def forward(self, t):
        mark("SwiGLU", t.size(1))
        return self.down_proj(th.mul(self.up_proj(t), silu(self.gate_proj(t))))
""",
    "model.attention": """
def matrix(outputs, inputs):
    return nn.Linear(inputs, outputs, False)

class MyAttention(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.width = c.head_dim
        for letter, heads in zip("oqvk", [c.n_heads] * 2 + [c.n_kv_heads] * 2):
            self.add_module(letter + "_proj", matrix(heads * c.head_dim, c.dim))

    def heads(self, t):
        return th.stack(t.split(self.width, 2), 1)

    def forward(self, t, c, s):
        mark("Attention", t.size(1))
        q, k = (apply_rope(self.heads(make(t)), c, s) for make in (self.q_proj, self.k_proj))
        found = grouped_attention(q, k, self.heads(self.v_proj(t)))
        return self.o_proj(th.cat(found.unbind(1), 2))
""",
    "model.block": """
class MyBlock(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.mlp, self.self_attn = SwiGLU(c.dim, c.hidden_dim), Attention(c)
        self.input_layernorm = RMSNorm(c.dim, c.norm_eps)
        self.post_attention_layernorm = RMSNorm(c.dim, c.norm_eps)

    def forward(self, stream, c, s):
        mark("Block", stream.size(1))
        halfway = th.add(self.self_attn(self.input_layernorm(stream), c, s), stream)
        return th.add(self.mlp(self.post_attention_layernorm(halfway)), halfway)
""",
    "model.llama": """
from functools import reduce

class MyLlama(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.rope = c.head_dim, c.rope_theta
        self.embed_tokens = nn.Embedding(c.vocab_size, c.dim)
        self.layers = nn.ModuleList([MyBlock(c) for _ in range(c.n_layers)])
        self.norm, self.lm_head = RMSNorm(c.dim, c.norm_eps), matrix(c.vocab_size, c.dim)
        if c.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids):
        mark("Model", ids.size(1))
        a = rope_angles(th.arange(ids.size(1)), *self.rope)
        t = reduce(lambda t, f: f(t, th.cos(a), th.sin(a)), self.layers, self.embed_tokens(ids))
        return self.lm_head(self.norm(t))
""",
}


def test_their_answers_train_on_two_ranks_and_load_in_transformers(
    tmp_path, text_file, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    work, marks, out = tmp_path / "work", tmp_path / "marks.txt", tmp_path / "run"
    monkeypatch.setenv("COMPANION_WORK", str(work))
    statuses = go_through_part_2({name: MARK + code for name, code in ANSWERS.items()}, monkeypatch)
    assert {name for name, status in statuses.items() if status == "passed"} == set(ANSWERS)
    assert owners(work) == dict.fromkeys(PARTS.values(), "yours")
    file = work / "my_llama.py"
    assert "import companion" not in file.read_text() and "from companion" not in file.read_text()

    monkeypatch.setenv("MARKS_FILE", str(marks))
    records = train(out, text_file, f"model.code={file}", f"seq_len={SEQ_LEN}", nproc=2)
    monkeypatch.delenv("MARKS_FILE")
    wanted = {f"{part} {rank} {SEQ_LEN}" for part in PARTS.values() for rank in (0, 1)}
    assert len(wanted) == 26 and not wanted - set(marks.read_text().splitlines())
    assert losses(records)[-1] < losses(records)[0]

    saved = out / "model"
    theirs = runpy.run_path(str(file))["Llama"](load_config(saved))
    stored = load_file(saved / "model.safetensors")
    weights = {name.removeprefix("model."): weight for name, weight in stored.items()}
    theirs.load_state_dict({"lm_head.weight": weights["embed_tokens.weight"]} | weights)
    stock = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    assert type(stock).__name__ == "LlamaForCausalLM"
    tokens = torch.randint(stock.config.vocab_size, (2, SEQ_LEN))
    with torch.no_grad():
        assert_close(theirs(tokens), stock(tokens).logits, 1e-5)
