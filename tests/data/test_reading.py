import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from companion.data import records as documents
from companion.data.records import Text
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from tests.helpers import exchange, story_texts, write_jsonl


def read(path, mode="auto"):
    return [piece.text for piece in Source([str(path)], mode).texts()]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("auto", ["a\nb\n\n c", "d"]),
        ("marker", ["a\nb\n\n c", "d"]),
        ("paragraph", ["a\nb", " c\n<|endoftext|>\nd\n<|endoftext|>"]),
        ("line", ["a", "b", " c", "<|endoftext|>", "d", "<|endoftext|>"]),
        ("none", ["a\nb\n\n c\n<|endoftext|>\nd\n<|endoftext|>\n"]),
    ],
)
def test_where_documents_end(tmp_path, mode, expected):
    (tmp_path / "a.txt").write_text("a\nb\n\n c\n<|endoftext|>\nd\n<|endoftext|>\n")
    assert read(tmp_path / "a.txt", mode) == expected


@given(
    words=st.lists(
        st.sampled_from(["the", " ", "\n", "\n\n", "龘", ".", "<|endoftext|>"]), min_size=150
    ),
    block=st.integers(1, 90),
)
def test_the_size_of_a_block_changes_no_document(words, block):
    text = "".join(words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE", 32)
        pieces = documents.split_documents(
            [text[i : i + block] for i in range(0, len(text), block)], "marker"
        )
        joined = "".join(piece.text + "\0" * piece.ends for piece in pieces).split("\0")
    expected = [part.strip("\n") for part in text.split("<|endoftext|>") if part.strip()]
    assert [part.strip("\n") for part in joined if part.strip()] == expected


def test_one_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path, tokenizer):
    text = "\n\n".join(story_texts(1000))
    (tmp_path / "long.txt").write_text(text)
    pieces = read(tmp_path / "long.txt")
    assert len(pieces) > 5
    assert [token for piece in pieces for token in tokenizer.encode(piece)] == tokenizer.encode(
        text
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    rows = [json.dumps({"text": t}, ensure_ascii=False) for t in ("café\nau\u2028lait", "你好")]
    contents = {
        "a.txt": "café\nau\u2028lait\n<|endoftext|>\n你好\n",
        "a.jsonl": "\n\n".join(rows),
        "jsonl in disguise.txt": "\n".join(rows) + "\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
        assert read(tmp_path / name) == ["café\nau\u2028lait", "你好"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "a", "id": 1}', "the keys body, id"),
        (b'{"text": null}', "must be a string"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "\xc3\xa0 caf\xe9"}', "not UTF-8"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "turn 1.*robot"),
        (b'{"messages": []}', "one or more turns"),
    ],
)
def test_a_bad_record_is_named_by_file_line_and_cause(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(CompanionError, match=rf"a\.jsonl, line 3.*{cause}"):
        read(tmp_path / "a.jsonl")


def test_folders_and_globs_are_read_in_order_without_hidden_files(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("b.txt", "a [1].txt", "in/c.md", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a [1].txt", "b.txt", "in/c.md"]
    assert read(tmp_path / "**") == read(tmp_path)
    assert read(tmp_path / "*.txt") == ["a [1].txt", "b.txt"]
    assert read(tmp_path / "a [1].txt") == ["a [1].txt"]


@pytest.mark.parametrize("name", ["missing.txt", "data/missing.jsonl", "storys"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(CompanionError, match="There is no data at"):
        Source([name])


def test_the_sample_is_capped_and_shared_between_files(tmp_path):
    """Fault 9: the bad last line shows that reading stops at the cap."""
    big = write_jsonl(tmp_path / "big.jsonl", [{"text": "a" * 99}] * 1000 + [{"bad": 1}])
    small = write_jsonl(tmp_path / "small.jsonl", [{"messages": exchange("bb", "cc")}])
    assert "".join(Source([str(big), str(small)]).sample(1005)) == "bb\ncc" + "a" * 1000


def test_a_reader_goes_on_from_any_position(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{i}"} for i in range(3)])
    source = Source([str(tmp_path)])
    everything, reader = list(Reader(source, chat=False)), Reader(source, chat=False)
    for done, _ in enumerate(reader, 1):
        assert list(Reader(source, False, reader.position())) == everything[done:]
    assert everything[3] == Text("b0")


def test_python_docs_is_real_prose_read_without_importing():
    script = """
import sys
from companion.data.python_docs import documents
text = "".join(documents())
assert 1e6 < len(text) < 4e6, len(text)
assert "Heap queue algorithm" in text and "smtplib" in text
assert not {"smtplib", "antigravity", "this", "turtle"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
