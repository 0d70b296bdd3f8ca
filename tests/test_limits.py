"""Fault 58: a slip of the keyboard, or a strange file, cannot keep a command busy for hours."""

import bz2
import json
import random

import pytest

from companion.errors import CompanionError
from companion.recipe import load_recipe
from companion.tokenizer import train_tokenizer
from tests.helpers import train_arguments


@pytest.mark.parametrize(
    "setting", ["model.n_layers=1000000", "model.vocab_size=5000000", "batch_size=1000000000"]
)
def test_an_absurd_size_is_refused_by_its_key_and_its_limit(setting):
    with pytest.raises(CompanionError, match=rf"{setting.partition('=')[0]} should be less.* 1000"):
        load_recipe("tiny", [setting])


def test_a_model_that_no_memory_could_hold_is_refused(cli, tmp_path, text_file):
    outcome = cli(*train_arguments(tmp_path / "run", text_file, "model.dim=10000000"))
    assert outcome.code == 2 and "model.dim=10000000" in outcome.err
    assert not (tmp_path / "run").exists()


def test_an_endless_word_is_learned_in_pieces():
    """Learned whole, a word's time grows with its square, and it gives tokens of any length."""
    genome = "".join(random.Random(0).choices("ACGT", k=1_000_000))
    repeats = train_tokenizer(["ACGT" * 2000], 300)
    assert max(len(repeats.token_bytes(token)) for token in range(repeats.vocab_size)) <= 256
    tokenizer = train_tokenizer([genome], 2048)
    assert tokenizer.vocab_size == 2048 and tokenizer.decode(tokenizer.encode(genome)) == genome


@pytest.mark.slow
def test_inspect_stops_at_a_stated_limit_in_a_small_archive_of_2_gb(cli, tmp_path, model_folder):
    (file := tmp_path / "a.txt.bz2").write_bytes(bz2.compress(b"the " * 2**18) * 2000)
    outcome = cli("data", "inspect", file, "--tokenizer", model_folder, "--json")
    assert json.loads(outcome.out)["tokens"] < 20_000_000
    assert "20,000,000 characters" in outcome.err
