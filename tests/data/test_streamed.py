"""Hub data sets, through the real `datasets` library and a hub on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

from companion.data.packed import Packed
from tests.data.mock_hub import NAME, mock_hub
from tests.helpers import story_texts

COMPANION_WITH_SMALL_SHARDS = """
import time
import datasets
from companion.cli import main
from companion.data import pack

time.sleep = lambda seconds: None  # the hub's client waits between its tries
pack.BATCH_CHARACTERS, pack.SHARD_TOKENS = 1000, 1000
datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
datasets.config.STREAMING_READ_RETRY_INTERVAL = datasets.config.STREAMING_OPEN_RETRY_INTERVAL = 0
# These two would reach beyond HF_ENDPOINT.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
main()
"""


def test_a_lost_connection_goes_on_from_the_last_shard(tmp_path, model_folder, tokenizer):
    texts = story_texts(150)
    lines = [json.dumps({"text": text, "id": i}) + "\n" for i, text in enumerate(texts)]
    files = {f"train-{i}.jsonl": "".join(lines[30 * i : 30 * i + 30]).encode() for i in range(5)}

    def prepare(url):
        places = {"HF_HOME": str(tmp_path / "hf"), "COMPANION_CACHE": str(tmp_path / "cache")}
        arguments = ["prepare", "tiny", f"data.train={NAME}", f"tokenizer={model_folder}"]
        return subprocess.run(
            [sys.executable, "-c", COMPANION_WITH_SMALL_SHARDS, *arguments],
            env=os.environ | places | {"HF_ENDPOINT": url},
            capture_output=True,
            text=True,
        )

    with mock_hub(files) as hub:
        hub.broken = {"train-4.jsonl"}
        broken = prepare(hub.url)
        assert broken.returncode == 2
        assert "goes on from the last shard" in broken.stderr
        assert "train-4.jsonl" in hub.fetched

        hub.broken, hub.fetched = set(), []
        mended = prepare(hub.url)
        assert "Packing goes on from shard" in mended.stderr
        # `datasets` opens the first file for its columns, and backs up by one file to resume.
        assert "train-1.jsonl" not in hub.fetched

    packed = Packed(Path(mended.stdout.strip()))
    expected = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_id]]
    assert packed.tokens(0, len(packed)).tolist() == expected
    assert prepare(hub.url).stdout == mended.stdout  # the hub has gone, and is not needed
