"""Folders that other programs wrote mean here what they mean there."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from companion.files import read_json, write_json
from companion.inference import Sampling, generate, load, stream
from companion.model import load_model, save_model
from companion.recipe import load_recipe
from companion.tokenizer import load_tokenizer, save_tokenizer
from companion.tokenizer.chat import CHATML
from companion.train.hf.weights import load_pretrained
from companion.workflows.export import export_gguf, export_hf
from tests.helpers import assert_close, exchange, fine_tune, random_llama
from tests.inference.llama_cpp import llama_server

TOKENS = torch.tensor([[3, 50, 7, 299, 120, 5]])
ADDED = {"<|im_end|>": 32000, "<|im_start|>": 32001, "<note>": 32002}
CHAT = exchange("Hi <note> there", "Hello")


def with_added_tokens(folder, real_data, **settings):
    """As a chat model made from Mistral or LLaMA 2 was published in 2023."""
    shutil.copy(real_data / "tokenizers" / "mistral_v1.model", folder / "tokenizer.model")
    added = {i: {"content": token, "special": "|" in token} for token, i in ADDED.items()}
    usual = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|im_end|>", "add_bos_token": True}
    usual |= {"added_tokens_decoder": added, "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", usual | settings)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_sentencepiece_model_takes_the_tokens_that_its_config_adds(tmp_path, real_data, settings):
    """Fault 43."""
    theirs, ours = with_added_tokens(tmp_path, real_data, **settings), load_tokenizer(tmp_path)
    assert ours.encode_chat(CHAT)[0] == theirs.apply_chat_template(CHAT)["input_ids"]
    for text in ("Hi there", "  two spaces", "a<note>b 你好\n"):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert (ours.vocab_size, ours.eos_id) == (32003, 32000)


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [False, True])
def test_and_so_does_its_gguf(tmp_path, real_data, legacy):
    """Fault 43."""
    theirs = with_added_tokens(tmp_path, real_data, legacy=legacy)
    save_model(random_llama(vocab_size=32003, dim=32), tmp_path)
    chat = exchange("Hi<note>there", "Hello, 你好")
    text = theirs.apply_chat_template(chat, tokenize=False)
    with llama_server(export_gguf(tmp_path, tmp_path / "a.gguf")) as post:
        ids = post("/tokenize", content=text, parse_special=True)["tokens"]
    assert ids == theirs.apply_chat_template(chat)["input_ids"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("more_rows", [0, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [3, 7]},
    ],
    ids=str,
)
def test_an_adapter_with_embeddings_of_its_own_gives_pefts_logits(
    tmp_path, tied, more_rows, settings
):
    """Fault 44."""
    save_model(random_llama(vocab_size=300, tie_embeddings=tied), tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(300 + more_rows, mean_resizing=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for weight in theirs.parameters():
        weight.data += 0.03 * torch.randn_like(weight) * weight.requires_grad
    theirs.save_pretrained(tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter")(TOKENS), theirs(TOKENS).logits, 1e-4)
    for_trainer = load_pretrained(tmp_path / "adapter", load_recipe("tiny"))
    assert_close(for_trainer(TOKENS).logits, theirs(TOKENS).logits, 1e-4)


SETTINGS = {"repetition_penalty": 1.8, "do_sample": True, "temperature": 0.6, "top_p": 0.9}


@pytest.fixture
def published(tmp_path, tokenizer):
    """In bfloat16, and with settings of its own."""
    folder = tmp_path / "published"
    save_model(random_llama(vocab_size=tokenizer.vocab_size).bfloat16(), folder)
    save_tokenizer(tokenizer, folder)
    file = folder / "generation_config.json"
    write_json(file, read_json(file) | SETTINGS)
    return folder


@pytest.mark.parametrize("lora", [False, True])
def test_an_export_keeps_the_dtype_the_size_and_the_settings(published, tmp_path, chat_file, lora):
    """Fault 45."""
    if lora:
        fine_tune(tmp_path / "run", published, chat_file, "lora.rank=2")
    export_hf(tmp_path / "run" if lora else published, out := tmp_path / "out")
    assert read_json(out / "config.json")["dtype"] == "bfloat16"
    assert len({(f / "model.safetensors").stat().st_size for f in (published, out)}) == 1
    assert read_json(out / "generation_config.json").items() >= SETTINGS.items()


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_follows_the_models_repetition_penalty(cli, published, beams):
    """Fault 45."""
    options = ["--temperature=0", "--max-new-tokens=30", f"--beams={beams}", "--json"]
    ours = json.loads(cli("generate", published, "--prompt=One day", *options).out)["token_ids"]
    theirs = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    prompt = torch.tensor([load_tokenizer(published).encode("One day")])
    greedy = {"do_sample": False, "max_new_tokens": 30, "num_beams": beams}
    assert ours == theirs.generate(prompt, **greedy)[0, prompt.shape[1] :].tolist()
    plain = cli("generate", published, "--prompt=One day", "--repetition-penalty=1", *options)
    assert json.loads(plain.out)["token_ids"] != ours


def test_generate_ends_at_the_models_stop_strings(published):
    """Fault 45."""
    greedy = Sampling(temperature=0, max_new_tokens=40)
    whole = generate(*load(published, "cpu"), "One day", greedy)
    stop = next(
        s for i in range(8, 99) if (s := whole.text[i : i + 4]).isascii() and s.isprintable()
    )
    file = published / "generation_config.json"
    write_json(file, read_json(file) | {"stop_strings": [stop]})

    model, tokenizer = load(published, "cpu")
    cut = generate(model, tokenizer, "One day", greedy)
    assert (cut.text, cut.finish) == (whole.text.partition(stop)[0], "stop")
    assert "".join(stream(model, tokenizer, "One day", greedy)) == cut.text
    assert stop in tokenizer.decode(cut.token_ids) and stop not in tokenizer.decode(
        cut.token_ids[:-1]
    )
