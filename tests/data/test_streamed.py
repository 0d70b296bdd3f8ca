"""Hub data sets, through the real `datasets` library and a hub on loopback."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from companion.data.packed import Packed
from companion.data.records import canonical
from companion.data.sources import Reader, Source
from tests.data.mock_hub import COMMIT, NAME, OLDER, mock_hub
from tests.helpers import COMPANION, assert_close, rewound, story_texts, train_arguments, weights

COMPANION_WITH_SMALL_SHARDS = """
import time
import datasets
from companion import cli
from companion.data import pack

time.sleep = lambda seconds: None  # the hub's client waits between its tries
pack.BATCH_CHARACTERS, pack.SHARD_TOKENS = 1000, 1000
datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
datasets.config.STREAMING_READ_RETRY_INTERVAL = datasets.config.STREAMING_OPEN_RETRY_INTERVAL = 0
# These two would reach beyond HF_ENDPOINT.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
getattr(cli, "program", cli.main)()
"""


def companion(hub, folder, *arguments, **variables):
    places = {"HF_HOME": str(folder / "hf"), "COMPANION_CACHE": str(folder / "cache")}
    return subprocess.run(
        [sys.executable, "-c", COMPANION_WITH_SMALL_SHARDS, *map(str, arguments)],
        env=os.environ | places | {"HF_ENDPOINT": hub.url} | variables,
        capture_output=True,
        text=True,
    )


def in_five_files(texts):
    """Each row holds seven records, so most shards end inside a row."""
    rows = [{"data": [{"text": t} for t in texts[i : i + 7]]} for i in range(0, len(texts), 7)]
    lines = [json.dumps(row) + "\n" for row in rows]
    return {f"train-{i}.jsonl": "".join(lines[5 * i : 5 * i + 5]).encode() for i in range(5)}


def test_a_lost_connection_goes_on_where_it_was_in_the_same_commit(
    tmp_path, model_folder, tokenizer
):
    """Fault 41."""
    texts = story_texts(175)
    prepare = ["prepare", "tiny", f"data.train={NAME}", f"tokenizer={model_folder}"]
    with mock_hub(in_five_files(texts[::-1])) as hub:
        hub.newest, hub.older, hub.broken = OLDER, in_five_files(texts), {"train-4.jsonl"}
        broken = companion(hub, tmp_path, *prepare)
        assert broken.returncode == 2
        assert "goes on from the last shard" in broken.stderr
        assert "train-4.jsonl" in hub.fetched

        hub.newest, hub.broken, hub.fetched = COMMIT, set(), []
        mended = companion(hub, tmp_path, *prepare)
        assert "Packing goes on from shard" in mended.stderr
        # `datasets` opens the first file for its columns, and backs up by one file to resume.
        assert "train-1.jsonl" not in hub.fetched

    packed = Packed(Path(mended.stdout.strip()))
    expected = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert packed.tokens(0, len(packed)).tolist() == expected
    assert companion(hub, tmp_path, *prepare).stdout == mended.stdout  # it needs no hub now


@pytest.mark.slow
def test_a_run_that_resumes_with_an_empty_cache_reads_the_commit_that_it_began_with(tmp_path):
    """Fault 41."""
    texts = story_texts(175)
    with mock_hub(in_five_files(texts[::-1])) as hub:
        hub.newest, hub.older = OLDER, in_five_files(texts)
        companion(hub, tmp_path, *train_arguments(tmp_path / "whole", NAME, "save_every=3"))
        hub.newest = COMMIT
        shutil.rmtree(tmp_path / "cache")
        out = rewound(tmp_path / "whole", tmp_path / "resumed", step=3)
        companion(hub, tmp_path, *train_arguments(out, NAME, "save_every=3"))
    assert_close(weights(out), weights(tmp_path / "whole"), 0)


def test_a_cell_from_the_hub_is_text_and_a_mirror_gets_no_token(tmp_path):
    """Faults 42 and 48."""
    table = b"question,answer\nBond?,007\nPrice?,1.50\nNA,1\n"
    (tmp_path / "a.csv").write_bytes(table)
    with mock_hub({"train.csv": table}) as hub:
        streamed = companion(hub, tmp_path, "data", "convert", NAME, HF_TOKEN="hf_secret")
    assert '"007"' in streamed.stdout, streamed.stderr
    assert list(map(json.loads, streamed.stdout.splitlines())) == [
        canonical(record) for record in Reader(Source([str(tmp_path / "a.csv")]), chat=True)
    ]
    assert hub.tokens == {None}


@pytest.mark.parametrize("asked", [False, True])
def test_a_mirror_of_models_gets_the_token_only_if_the_user_asks(tmp_path, asked):
    """Fault 48."""
    variables = {"HF_TOKEN": "hf_secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0" * asked}
    with mock_hub({}) as hub:
        command = [*COMPANION, "data", "pack", "stories", "--tokenizer", "owner/gated"]
        variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert hub.tokens and ("Bearer hf_secret" in hub.tokens) == asked
    assert ("HF_HUB_DISABLE_IMPLICIT_TOKEN=0" in done.stderr) != asked


@pytest.mark.slow
def test_prepare_exits_well_after_streaming_a_part_of_a_parquet_file(tmp_path, model_folder):
    """Arrow's threads are then still reading ahead, and would abort the process as it exits."""
    import pyarrow as arrow
    from pyarrow import parquet

    file = io.BytesIO()
    table = arrow.table({"text": story_texts(200) * 600})  # more than the 32 MB of Arrow's one read
    parquet.write_table(table, file, 20_000, use_dictionary=False, compression="none")
    prepare = ["prepare", "tiny", f"data.train={NAME}", f"tokenizer={model_folder}"]
    with mock_hub({"train.parquet": file.getvalue()}) as hub:
        done = companion(hub, tmp_path, *prepare, "data.max_tokens=5000")
    assert done.returncode == 0, done.stderr
