import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from companion.data import pack as packing
from companion.data.batches import IGNORE, Windows, shuffled_rows
from companion.data.pack import pack
from companion.data.packed import Packed
from companion.data.records import PIECE
from companion.data.sources import Source
from companion.data.split import held_apart
from companion.errors import CompanionError
from companion.files import read_json, write_json
from companion.tokenizer import load_tokenizer, train_tokenizer
from tests.helpers import pause_at, running, story_texts, wait_until, write_jsonl


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPANION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_shards(cache, monkeypatch):
    monkeypatch.setattr(packing, "BATCH_CHARACTERS", 300)
    monkeypatch.setattr(packing, "SHARD_TOKENS", 200)


@pytest.fixture(scope="module")
def packed(text_file, tokenizer):
    return pack(Source([str(text_file)]), tokenizer)


def everything(packed):
    return packed.tokens(0, len(packed)).tolist()


def expected(tokenizer, texts):
    return [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]


def test_shards_read_as_one_array(small_shards, text_file, tokenizer):
    packed, tokens = pack(Source([str(text_file)]), tokenizer), expected(tokenizer, story_texts(60))
    assert len(packed.index["shards"]) > 10
    assert everything(packed) == tokens
    for start in range(0, len(tokens) - 500, 37):
        assert packed.tokens(start, start + 500).tolist() == tokens[start : start + 500]
    assert everything(pack(Source([str(text_file)]), tokenizer, max_tokens=777)) == tokens[:777]


@pytest.mark.parametrize("threads", ["true", "false"])
@pytest.mark.parametrize("chunk", [1, 700, 10**6])
def test_chunks_encoded_at_once_give_each_documents_own_tokens(
    cache, tmp_path, tokenizer, monkeypatch, threads, chunk
):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", threads)
    monkeypatch.setattr(packing, "CHUNK_CHARACTERS", chunk)
    monkeypatch.setattr(packing, "CHUNKS_AT_ONCE", 5)
    stories = story_texts(300)
    long = "\n\n".join(stories)  # it comes in pieces, which take longer than what follows them
    assert len(long) > 2 * PIECE
    texts = [long, *stories[:30], "你好 🙂\t½", "a"]
    data = tmp_path / "uneven.txt"
    data.write_text("<|endoftext|>".join(texts), encoding="utf-8")
    assert everything(pack(Source([str(data)]), tokenizer)) == expected(tokenizer, texts)


def test_nothing_is_read_beyond_the_batch_that_is_wanted(small_shards, tmp_path, tokenizer):
    texts = [f"{i:099}" for i in range(30)]  # with its end, each is a third of a batch
    data = write_jsonl(tmp_path / "rows.jsonl", [*({"text": text} for text in texts), {"no": 1}])
    tokens = expected(tokenizer, texts)
    assert everything(pack(Source([str(data)]), tokenizer, max_tokens=len(tokens))) == tokens

    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(CompanionError, match="line 31"):
        pack(Source([str(data)]), tokenizer)
    index = read_json(next(tmp_path.glob("cache/packed/*/index.json")))
    assert index["position"] == {"part": 0, "records": 30}
    assert [shard["bytes"] for shard in index["shards"]] == [3 * 99] * 10


def test_conversations_keep_their_masks_across_shards(small_shards, chat_file, tokenizer):
    source = Source([str(chat_file)])
    packed = pack(source, tokenizer, chat=True)
    rows, _, _ = held_apart(packed, None, 500, shares=[1])
    assert len(packed.index["shards"]) > 2
    assert len(rows) == 40
    for i, messages in enumerate(source.parts[0].records(chat=True)):
        ids, mask = tokenizer.encode_chat(messages)
        assert rows.row(i)[0].tolist() == ids[:-1]
        assert rows.row(i)[1].tolist() == np.where(mask, ids, IGNORE)[1:].tolist()


def test_the_cache_follows_content_and_tokenizer(cache, tmp_path, text_file, tokenizer):
    first = pack(Source([str(text_file)]), tokenizer).folder
    written = (first / "00000.tokens").stat().st_mtime_ns
    copy = shutil.copy(text_file, tmp_path / "copy.txt")
    assert pack(Source([str(copy)]), tokenizer).folder == first
    assert (first / "00000.tokens").stat().st_mtime_ns == written

    assert pack(Source([str(copy)], "line"), tokenizer).folder != first
    assert pack(Source([str(copy)]), train_tokenizer(["abc"], 300)).folder != first
    copy.write_text(text_file.read_text().replace("e", "a", 1))
    assert pack(Source([str(copy)]), tokenizer).folder != first


def test_packing_that_is_killed_goes_on_from_the_last_shard(cache, tmp_path, model_folder, capsys):
    texts, data = story_texts(500), tmp_path / "large.txt"
    data.write_text("<|endoftext|>".join(texts * 2))
    small = "from companion.data import pack\npack.BATCH_CHARACTERS = pack.SHARD_TOKENS = 20_000\n"
    variables = os.environ | pause_at(tmp_path, "00001.tokens", count=2)
    with (tmp_path / "planted" / "sitecustomize.py").open("a") as first_lines:
        first_lines.write(small)
    arguments = ["prepare", "tiny", f"data.train={data}", f"tokenizer={model_folder}"]
    with running(arguments, env=variables) as process:
        wait_until((tmp_path / "paused").exists)
        [second] = cache.glob("packed/*/00001.tokens")
        process.kill()
        process.wait()
    assert not read_json(second.with_name("index.json"))["complete"]
    written = second.with_name("00000.tokens").stat().st_mtime_ns

    tokenizer = load_tokenizer(model_folder)
    packed = pack(Source([str(data)]), tokenizer)
    assert "goes on from shard 1" in capsys.readouterr().err
    assert second.with_name("00000.tokens").stat().st_mtime_ns == written
    assert np.array_equal(packed.tokens(0, len(packed)), np.tile(expected(tokenizer, texts), 2))


def test_too_little_disk_is_refused_first(cache, text_file, tokenizer, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(CompanionError, match=r"MB are free.*COMPANION_CACHE"):
        pack(Source([str(text_file)]), tokenizer)
    assert not list(cache.rglob("*.tokens"))


def test_a_disk_that_fills_keeps_the_finished_shards(small_shards, text_file, tokenizer, capsys):
    def fill(file):
        if file.stem == "00003":
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CompanionError, match="filled up"):
        patch.setattr(packing, "flush_to_disk", fill)
        pack(Source([str(text_file)]), tokenizer)
    packed = pack(Source([str(text_file)]), tokenizer)
    assert "goes on from shard 3" in capsys.readouterr().err
    assert everything(packed) == expected(tokenizer, story_texts(60))


def test_damaged_or_newer_data_is_refused(cache, text_file, tokenizer):
    folder = pack(Source([str(text_file)]), tokenizer).folder
    (folder / "00000.tokens").write_bytes(b"ab")
    with pytest.raises(CompanionError, match="damaged"):
        Packed(folder)
    write_json(folder / "index.json", {"format_version": 99})
    with pytest.raises(CompanionError, match="format 99"):
        Packed(folder)


class Counting:
    """Stands for packed text in which each token is its own position."""

    def tokens(self, start, stop):
        return np.arange(start, stop)


@given(tokens=st.integers(200, 600), seq_len=st.integers(1, 16), seed=st.integers(0, 2**32 - 1))
def test_an_epoch_meets_each_row_once_and_never_the_held_out_text(tokens, seq_len, seed):
    train, val = Windows(Counting(), seq_len, 0, tokens).split(2)
    rows = shuffled_rows(train, seed, range(3 * len(train)))
    first_epoch = np.concatenate([targets for _, targets in rows[: len(train)]])
    assert sorted(first_epoch) == list(range(1, len(train) * seq_len + 1))
    assert max(targets.max() for _, targets in rows) < val.row(0)[1].min()
    assert all(np.array_equal(inputs + 1, targets) for inputs, targets in rows)

    resumed = shuffled_rows(train, seed, range(7, 3 * len(train)))
    assert np.array_equal(resumed, rows[7:])


def test_each_seed_and_each_epoch_has_its_own_order(packed):
    rows = Windows(packed, 16, 0, len(packed))
    first = np.array(shuffled_rows(rows, 0, range(20)))
    assert not np.array_equal(first, shuffled_rows(rows, 1, range(20)))
    assert not np.array_equal(first, shuffled_rows(rows, 0, range(len(rows), len(rows) + 20)))


def test_a_tokenizer_that_adds_a_space_and_a_start_token_does_so_once(cache, real_data):
    tokenizer = load_tokenizer(real_data / "tokenizers/mistral_v1.model")
    path = real_data / "english/tinyshakespeare.txt"
    whole = [1, *tokenizer.encode(path.read_text()), 2]
    assert everything(pack(Source([str(path)]), tokenizer)) == whole
    assert tokenizer.encode_chat([{"role": "user", "content": "a"}])[0][0] == 1
