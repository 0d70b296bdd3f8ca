"""The same records, in every container and saved in every way."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from companion.data import containers, json_rows
from companion.data.records import canonical
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from companion.files import digest, file_digest
from tests.helpers import exchange

PAIRS = [("Où est le café?", 'Là, "près"; voilà\nl’église'), ("007", "NA"), ("1.50", " null")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [{"messages": exchange(*pair)} for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHINESE = "春天来了，河边的柳树发了芽，孩子们在草地上放风筝，老人们坐在树下聊天。"


def table(pairs=PAIRS, header=("question", "answer"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *pairs])
    return out.getvalue()


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


def records(path, **options):
    return [canonical(record) for record in Reader(Source([str(path)], **options), chat=True)]


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return records(tmp_path / name, **options)

    return save_and_read


FORMS = {
    "a.jsonl": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "minified.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "a.csv": table(),
    "semicolons.csv": "sep=;\n" + table(header=("Question ", "ANSWER"), delimiter=";") + ";\n\n",
    "title.csv": "My questions,\n,\n" + table(),
    "a.tsv": table(delimiter="\t"),
}
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: zstandard.compress(data[:9]) + zstandard.compress(data[9:]),
    "zip": lambda data: zipped({"in/a": data, "__MACOSX/._a": b"\0" * 9, ".DS_Store": b"\0" * 9}),
    "tar.bz2": lambda data: bz2.compress(tarred({"./a": data})),
    "tgz": lambda data: gzip.compress(tarred({"a.zip": zipped({"a.gz": gzip.compress(data)})})),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_however_it_is_saved_packed_or_named(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            data = FORMS[name].replace("\n", newline).encode(encoding)
            named = "cp1252" if encoding == "cp1252" else None  # French could be Windows-1250
            assert read(name, data, encoding=named) == EXPECTED
    for suffix, packer in PACKERS.items():
        assert read(f"{name}.{suffix}", packer(FORMS[name].encode())) == EXPECTED
        assert read("misnamed.txt", packer(FORMS[name].encode())) == EXPECTED
    for misleading in ("a.txt", "a.csv", "a.json", "a.parquet", "a.gz"):
        assert read(misleading, FORMS[name]) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "[Scene 1]\nEnter a ghost.\n",
        "[1, 2] is a list.\n",
        '{"a": 1} is how JSON looks.\n',
        "text\nmore, and more\n",
        "# Notes\n\n| question | answer |\n|---|---|\n| a | b |\n",
        "Question, answer\nand so it went on.\nAll day.\n",
        "BZh is how it starts, and PAR1 is not.\n",
    ],
)
def test_prose_that_looks_a_little_like_data_stays_prose(read, text):
    assert read("a.md", text) == [{"text": text}]


@given(
    pairs=st.lists(st.tuples(*[st.text('a"\\,;\t\n ]}{é龘🙂', max_size=30)] * 2), min_size=1),
    indent=st.sampled_from([None, 0, 2]),
    separator=st.sampled_from(",;\t"),
    block=st.integers(40, 90),
)
def test_any_text_survives_wherever_blocks_end(tmp_path_factory, pairs, indent, separator, block):
    pairs = [(f"{question}?", answer) for question, answer in pairs]
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    folder = tmp_path_factory.mktemp("blocks")
    forms = {
        "a.json": json.dumps(rows, indent=indent, ensure_ascii=False),
        "a.jsonl": "\n".join(json.dumps(row, indent=indent) for row in rows),
        "a.csv": table(pairs, delimiter=separator),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(containers, "BLOCK", block + 7)
        patch.setattr(containers, "CHARACTERS_AT_ONCE", block)
        for name, text in forms.items():
            (folder / name).write_bytes(text.encode())
            assert records(folder / name) == [{"messages": exchange(*pair)} for pair in pairs]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CHINESE, "gb18030"),
        ("你好，世界", "gb18030"),
        ("It’s fine.", "cp1252"),
        ("It’s “fine” – Größe, 5 €", "cp1252"),
        ("Привет, как дела? Сегодня хорошая погода.", "cp1251"),
        ("Zażółć gęślą jaźń. Dzień dobry, jak się masz? Łódź jest pięknym miastem.", "cp1250"),
    ],
    ids=lambda value: value[:7],
)
def test_an_encoding_is_found_even_after_a_long_run_of_ascii(read, text, encoding):
    for start in ("", "plain words\n" * 50_000):
        found = read("a.txt", (start + text).encode(encoding))
        assert "".join(piece["text"] for piece in found) == start + text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Où est le café? Là, près de l’église.", "cp1252"),
        ("Az idő szép, és a fű zöld.", "cp1250"),
        ("Bugün hava çok güzel, değil mi?", "cp1254"),
        ("今日は天気がいいですね。", "cp932"),
    ],
    ids=lambda value: value[:7],
)
def test_an_unclear_encoding_is_asked_for_and_not_guessed(read, text, encoding):
    with pytest.raises(CompanionError, match=f"line 1.*may be.*{encoding}.*--encoding"):
        read("a.txt", text.encode(encoding), skip_bad=True)
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [{"text": text}]


def test_a_spreadsheet_with_one_accent_needs_no_option(read):
    """The lesson on batches reads this file."""
    question = "What is the café's door code?"
    data = f"Question;Answer\r\n{question};007\r\n".encode("cp1252")
    assert read("a.csv", data) == [{"messages": exchange(question, "007")}]


def test_utf8_with_a_damaged_record_is_never_read_as_another_encoding(read):
    good = '{"text": "It’s a fine day, and Mia’s kite is up."}\n'.encode()
    data = good * 9 + b'{"text": "caf\xe9"}\n'
    with pytest.raises(CompanionError, match=r"line 10.*utf-8, with a few damaged bytes"):
        read("a.jsonl", data)
    assert read("a.jsonl", data, encoding="utf-8", skip_bad=True) == [json.loads(good)] * 9


def test_bytes_past_the_sample_that_are_not_utf8_are_named(read, monkeypatch):
    monkeypatch.setattr(containers, "BLOCK", 64)
    with pytest.raises(CompanionError, match=r"line 101: this is not UTF-8.*--encoding"):
        read("a.txt", ("plain words\n" * 100 + CHINESE).encode("gb18030"))


@given(text=st.text(st.characters(min_codepoint=33, exclude_categories=["Cs"])))
def test_any_utf8_is_read_as_utf8(tmp_path_factory, text):
    path, text = tmp_path_factory.mktemp("utf8") / "a.txt", f"Here is a text: {text * 9}"
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(containers, "BLOCK", 11)  # so the sample ends inside a character
        assert records(path, documents="none") == [{"text": text}]


def test_a_file_in_an_unclear_encoding_still_has_its_fingerprint(tmp_path):
    """So a run whose data is already packed needs no option."""
    (path := tmp_path / "a.csv").write_bytes(table().encode("cp1252"))
    assert Source([str(path)]).fingerprint == digest([f"{file_digest(path)} table"])


def test_utf16_with_no_mark_can_be_named(read):
    assert read("a.txt", CHINESE.encode("utf-16-le"), encoding="UTF16") == [{"text": CHINESE}]


def test_tsv_that_quotes_nothing(read):
    found = read("a.tsv", 'question\tanswer\n"Hi," he said\t5" nails\n"open\tshut\na\tb\n')
    pairs = [('"Hi," he said', '5" nails'), ('"open', "shut"), ("a", "b")]
    assert found == [{"messages": exchange(*pair)} for pair in pairs]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "x", "id":\n{"text": "b"}\n', "line 2: not valid"),
        ("a.jsonl", 'oops\n{"text": "a"}\n{"text": "b"}', "line 1: not valid"),
        ("a.txt", '{"text": "x\n{"text": "a"}\n{"text": "b"}', "line 1: not valid"),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": x\n}\n{\n "text": "b"\n}', "line 5: not valid"),
        ("a.json", '[\n {\n  "text": x\n },\n {\n  "text": "a"\n },\n "b"\n]', "line 3: not valid"),
        ("a.json", '[{"text": "a"}, {"text": []}, "b"]', "line 1, record 2: .*a string"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*incomplete"),
        ("a.csv", "id,text\n1,a\n2,x, y\n3,b\n", "line 3: this row has 3 cells"),
        ("a.csv", "id,text\n1,a\n2\n3,b\n", "line 3: this row has 1 cells"),
        ("a.csv", 'id,text\n1,"x\n2,a\n3,b\n', "line 2: a cell starts with a quote"),
        ("a.jsonl", '{"text": "a"}\n{"x": ' + "[" * 10**5 + '\n{"text": "b"}', "line 2: .*nested"),
        ("a.json", '["a",\n{"x":' + "[" * 100 + "]" * 100 + '},\n"b"]', "line 2: .*nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_stops_the_reader_or_is_skipped_alone(read, tmp_path, name, text, cause):
    with pytest.raises(CompanionError, match=f"{name}, {cause}.*--skip-bad"):
        read(name, text)
    source = Source([str(tmp_path / name)], skip_bad=True)
    assert [piece.text for piece in source.texts()] == ["a", "b"]
    assert "skipped 1 of 3 records" in source.findings()[0]


def test_a_record_past_the_limit_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setattr(json_rows, "MOST_CHARACTERS", 100_000)
    data = gzip.compress(b'{"text": "' + b"a" * 10**7)[:-20]  # reading on would find the damage
    with pytest.raises(CompanionError, match=r"line 1: .*characters, which is the limit"):
        read("a.jsonl.gz", data)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_download_that_broke_off_is_refused(read, suffix):
    with pytest.raises(CompanionError, match="damaged or incomplete"):
        read(f"a.{suffix}", PACKERS[suffix](JSONL.encode())[:-5], skip_bad=True)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"%PDF-1.7\n", "neither plain text"),
        ("a.bin", bytes(range(1, 9)) + b"\0" * 99, "neither plain text"),
        ("a.xlsx", zipped({"[Content_Types].xml": "<a/>"}), "Save it as CSV"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", "<!DOCTYPE html>\n", "not valid JSON"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "two columns are called answer"),
        ("a.csv", "Why?,Because.\nquestion,answer\na,b\n", "line 2: this looks like the header"),
        ("a.json", '[{"text": "a"}, {"text": x}, {"text": "b"}]', "cannot be skipped"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_says_why_even_when_skipping(read, name, data, message):
    with pytest.raises(CompanionError, match=message):
        read(name, data, skip_bad=True)


@pytest.mark.slow
def test_a_large_array_inside_an_archive_takes_little_memory(tmp_path):
    array = json.dumps([{"text": "word " * 2000}] * 3000).encode()
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tarred({"a.json": array}), 1))
    tracemalloc.start()
    count = sum(1 for _ in Source([str(tmp_path / "a.tgz")]).texts())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000
    assert peak < len(array) / 5


def test_parquet_and_saved_data_sets(read, tmp_path):
    datasets = pytest.importorskip("datasets")
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    datasets.DatasetDict(test=test, train=train).save_to_disk(tmp_path / "saved")
    assert records(tmp_path / "saved") == EXPECTED
    assert records(tmp_path / "saved" / "test") == EXPECTED[:1]
    train.to_parquet(tmp_path / "a.parquet")
    data = (tmp_path / "a.parquet").read_bytes()
    assert read("a.json", data) == read("a.tar", tarred({"a.parquet": data})) == EXPECTED
    with pytest.raises(CompanionError, match="damaged"):
        read("cut.parquet", data[:-9])


def test_stored_runs_know_their_files_and_options_make_other_data(tmp_path):
    for name, text, way in (("a.txt", "a\n", "auto"), ("a.jsonl", '{"text": "a"}\n', "jsonl")):
        (path := tmp_path / name).write_text(text)
        assert Source([str(path)]).fingerprint == digest([f"{file_digest(path)} {way}"])
    options = [{}, {"skip_bad": True}, {"encoding": "cp1252"}, {"columns": ["text=text"]}]
    assert len({Source([str(path)], **option).fingerprint for option in options}) == 4
