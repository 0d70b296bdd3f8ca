"""LoRA on a base model that has never met its own chat tokens."""

import peft
import pytest
import torch

from companion.inference import Sampling, generate_batch, load
from companion.model import load_model
from companion.run import RunFolder
from companion.tokenizer import save_tokenizer
from companion.tokenizer.extend import extend_tokenizer
from tests.helpers import (
    assert_close,
    exchange,
    fine_tune,
    losses,
    metrics,
    rewound,
    save_base,
    weights,
    write_jsonl,
)

TOKENS = torch.tensor([[3, 50, 1, 4, 299, 120, 1]])
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rows = [{"messages": exchange(f"Is {i} a number?", "yes")} for i in range(40)]
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


def test_replies_end_by_themselves(tmp_path, tokenizer, chats):
    """Fault 31. benchmarks/ending.py does the same with the real model."""
    base = save_base(tmp_path / "base", tokenizer)
    fine_tune(tmp_path / "run", base, chats, "lora.rank=8", "steps=80", "lr=0.03")
    prompts = [exchange(f"Is {i} a number?", "")[:1] for i in range(20)]
    sampling = Sampling(max_new_tokens=12, seed=0)
    replies = generate_batch(*load(tmp_path / "run", "cpu"), prompts, sampling)
    assert sum(reply.finish == "stop" for reply in replies) >= 19


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [True, False])
def test_both_trainers_train_those_rows_alone_and_peft_agrees(tmp_path, tokenizer, chats, tied):
    base = save_base(tmp_path / "base", tokenizer, tied)
    before = load_model(base).state_dict()[EMBEDDING]
    for trainer in ("companion", "transformers"):
        settings = ["lora.rank=2", "save_every=3", f"trainer={trainer}"]
        run = RunFolder(tmp_path / trainer)
        fine_tune(run.path, base, chats, *settings)
        changed = (weights(run.path)[EMBEDDING] != before).any(dim=1).nonzero().flatten().tolist()
        assert tokenizer.token_id("<|end|>") in changed and max(changed) < 6

        merged = load_model(run.model)(TOKENS)
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(run.adapter)
        assert_close(theirs(TOKENS).logits, merged, 1e-4)
        assert_close(load_model(run.adapter)(TOKENS), merged, 1e-4)
        again = rewound(run.path, tmp_path / f"{trainer} again", step=3)
        fine_tune(again, base, chats, *settings)
        assert_close(weights(again), weights(run.path), 0)
    ours, theirs = (losses(metrics(tmp_path / name)) for name in ("companion", "transformers"))
    assert_close(ours, theirs, 1e-5)


def test_a_model_that_knows_its_tokens_keeps_its_embeddings(tmp_path, model_folder, chats):
    fine_tune(tmp_path, model_folder, chats, "lora.rank=2")
    assert weights(tmp_path)[EMBEDDING].equal(load_model(model_folder).state_dict()[EMBEDDING])


def test_lora_trains_the_rows_of_tokens_that_the_recipe_adds(tmp_path, model_folder, tokenizer):
    text = "مرحبا بالعالم، هذا نص. " * 100
    (file := tmp_path / "arabic.txt").write_text(text, encoding="utf-8")
    save_tokenizer(extend_tokenizer(tokenizer, [text], 8), tmp_path / "words")
    settings = ["lora.rank=2", f"tokenizer={tmp_path / 'words'}"]
    fine_tune(tmp_path / "run", model_folder, file, *settings, recipe="tiny")
    before = load_model(tmp_path / "run" / "base").state_dict()[EMBEDDING]
    changed = (weights(tmp_path / "run")[EMBEDDING] != before).any(dim=1)
    assert changed.tolist() == [False] * tokenizer.vocab_size + [True] * 8
