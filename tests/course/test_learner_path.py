"""SmolLM2, run by a Llama that is made of the lessons' printed solutions and nothing else."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import companion
from companion import course
from companion.course.mine.keeping import PARTS, owners
from companion.course.real import PASSAGE, SMOL
from companion.model.folder import load_config
from companion.tokenizer import load_tokenizer
from tests.course.reader import go_through_part_2, printed_solutions

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def folder(from_hub):
    return from_hub(SMOL)


@pytest.fixture(scope="module")
def smol_tokenizer(folder):
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    """The file of a reader who typed in every solution."""
    work = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPANION_WORK", str(work))
        go_through_part_2(printed_solutions(), patch)
        assert set(owners(work).values()) == {"yours"}
        return course.my_llama()


@pytest.fixture(scope="module")
def model(mine, folder):
    with torch.device("meta"):
        model = mine.Model(load_config(folder))
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("model."): weight.float() for name, weight in stored.items()}
    weights["lm_head.weight"] = weights["embed_tokens.weight"]
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False)


def loss(model, tokenizer):
    """On a story told twice: the second telling is easy for a model that can look back."""
    ids = torch.tensor(tokenizer.encode(f"{PASSAGE} {PASSAGE}"))
    return F.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()


def write(model, tokenizer):
    ids = tokenizer.encode(f"{PASSAGE} The next day,")
    for _ in range(12):
        ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    return tokenizer.decode(ids[-12:])


def test_every_part_computes_and_the_package_does_not(model):
    ran, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, arg: ran.add(frame.f_code))
    try:
        model(torch.tensor([[1, 2, 3]]))
    finally:
        sys.setprofile(before)

    theirs = {code.co_qualname for code in ran if code.co_filename.endswith("my_llama.py")}
    assert set(PARTS.values()) <= {name.removesuffix(".forward") for name in theirs}
    package = Path(companion.__file__).parent
    assert not [code for code in ran if Path(code.co_filename).is_relative_to(package)]


def test_the_logits_are_those_of_transformers(model, folder, smol_tokenizer):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([smol_tokenizer.encode(PASSAGE)])
    with torch.no_grad():
        # Logits reach 36, so the largest get a few more units in float32's last place.
        torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-4, rtol=1e-6)


def test_pairing_the_wrong_dimensions_ruins_the_loss_and_the_text(
    model, mine, smol_tokenizer, monkeypatch
):
    def turn_neighbours(x, cos, sin):
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)

    right_loss, right_text = loss(model, smol_tokenizer), write(model, smol_tokenizer)
    monkeypatch.setattr(mine.module, "apply_rope", turn_neighbours)
    wrong_loss, wrong_text = loss(model, smol_tokenizer), write(model, smol_tokenizer)

    assert right_loss < 1.4 and wrong_loss > right_loss + 1
    assert right_text.startswith(" she went to the park again.")
    assert wrong_text.count("she was a little girl") == 2  # it loses the story, and loops
