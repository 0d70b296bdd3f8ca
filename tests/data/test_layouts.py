import json
import re

import pytest

from companion.data.pack import pack
from companion.data.records import canonical
from companion.data.sources import Reader, Source
from companion.errors import CompanionError
from tests.helpers import exchange, write_jsonl


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def spoken(*pairs):
    return [{"from": role, "value": content} for role, content in pairs]


ONE, TWO = exchange("q", "a"), exchange("q", "a") + exchange("r", "b")
SYSTEM = turns(("system", "s"))
PAIR = {"prompt": TWO[:3], "chosen": "b", "rejected": "c"}
TRANSCRIPT = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"
WORSE = TWO[:3] + turns(("assistant", "c"))
CALL = {"name": "add", "arguments": '{"x": 1}'}
CALLED = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
USED = [ONE[0], {"role": "assistant", "content": "", "tool_calls": [CALLED]}, *turns(("tool", "2"))]


@pytest.fixture
def read(tmp_path):
    def save_and_read(*rows, chat=True, **options):
        source = Source([str(write_jsonl(tmp_path / "a.jsonl", rows))], **options)
        return [canonical(record) for record in Reader(source, chat)]

    return save_and_read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Text": "a", "id": 1}, {"text": "a"}),
        (TWO, TWO),
        ({"Messages": [{"Role": "USER", "Content": "q"}, ONE[1]]}, ONE),
        ({"messages": json.dumps(ONE)}, ONE),
        ({"messages": turns(("user", [{"type": "text", "text": "q"}]), ("assistant", "a"))}, ONE),
        ({"system": "s", "conversations": spoken(("human", "q"), ("gpt", "a"))}, SYSTEM + ONE),
        ({"instruction": "q", "input": "", "output": "a"}, ONE),
        ({"instruction": "q", "input": "x", "output": "a"}, exchange("q\n\nx", "a")),
        ({"instruction": "q", "context": "x", "response": "a"}, exchange("q\n\nx", "a")),
        ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, TWO),
        ({"instruction": "q", "instances": [{"input": "", "output": "a"}]}, ONE),
        ({"instruction": "Human: q\nAssistant:a\nHuman: r\nAssistant:", "output": "b"}, TWO),
        ({"prompt": "q", "completion": " a"}, exchange("q", " a")),
        ({"prompt": ONE[:1], "completion": ONE[1:]}, ONE),
        ({"System Prompt": "s", "question": "q", "answer": 42}, SYSTEM + exchange("q", "42")),
        ({"prompt": "q", "chosen": "b", "rejected": "c"}, PAIR | {"prompt": ONE[:1]}),
        ({"prompt": TRANSCRIPT, "chosen": " b", "rejected": " c"}, PAIR),
        ({"chosen": TRANSCRIPT + " b", "rejected": TRANSCRIPT + " c"}, PAIR),
        ({"chosen": TWO, "rejected": WORSE}, PAIR),
        ({"prompt": "q", "chosen": TWO, "rejected": WORSE, "messages": TWO}, PAIR),
        ({"prompt": TWO[:3], "chosen": TWO, "rejected": WORSE}, PAIR),
        ({"conversations": TWO[:3], "chosen": TWO[3], "rejected": WORSE[3]}, PAIR),
        (
            {"chosen": TWO, "rejected": exchange("q", "c")},
            {"prompt": ONE[:1], "chosen": TWO[1:], "rejected": WORSE[3:]},
        ),
        ([ONE[0], {"role": "assistant", "tool_calls": [{"function": CALL}]}, USED[2]], USED),
        (spoken(("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2")), USED),
        (
            {"messages": SYSTEM + ONE, "tools": [{"name": "add"}]},
            {"messages": SYSTEM + ONE, "tools": [{"name": "add"}]},
        ),
    ],
)
def test_each_layout_and_its_canonical_form_converts_to_itself(read, row, expected):
    expected = {"messages": expected} if isinstance(expected, list) else expected
    assert read(row, row) == [expected] * 2
    assert read(expected) == [expected]


def test_no_turn_is_dropped_whatever_its_speaker_is_called(read):
    """Fault 13."""
    row = spoken(("human", "q"), ("gpt", "a"), ("Human", "r"), ("Assistant", "b"))
    assert read({"conversations": row}) == [{"messages": TWO}]


def test_a_row_with_text_and_its_parts_serves_both_objectives(read):
    row = {"instruction": "q", "output": "a", "text": "### q a"}
    assert read(row, chat=False) == [{"text": "### q a"}]
    assert read(row, chat=True) == [{"messages": ONE}]
    assert read(row | {"output": [1]}) == [{"text": "### q a"}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "q", "answer": "a", "solution": "b"}, 'both "answer" and "solution"'),
        ({"instruction": None, "input": "x", "output": "a"}, '"instruction" must be a string'),
        ({"story": "Total", "question": "", "answer": ""}, "question and answer are both empty"),
        ({"data": [{"title": "t", "paragraphs": [{"context": "A long text."}]}]}, "nested inside"),
        ({"question": "q", "answer": float("nan")}, "not null"),
        ({"prompt": "q", "output": "a", "chosen": "a"}, '"rejected" must be a string'),
        ({"chosen": "a", "rejected": "b"}, "two answers to one prompt"),
        ({"messages": turns(("user", [{"type": "image_url"}]))}, "turn 1.*image_url"),
        ({"\x1b[2J": "a"}, r"keys \\x1b\[2J"),
    ],
)
def test_an_unclear_record_gets_a_message_and_no_guess(read, row, cause):
    with pytest.raises(CompanionError, match=f"a.jsonl, line 1.*{cause}"):
        read(row)


def test_the_mapping_that_the_message_shows_works(read):
    row = {"id": "7", "frage": "Warum?", "antwort": "Darum eben."}
    with pytest.raises(CompanionError, match="keys id, frage, antwort") as error:
        read(row)
    as_text, as_chat = re.findall(r"--columns ([\w=,]+)", str(error.value))
    assert read(row, columns=[as_text]) == [{"text": "Darum eben."}]
    assert read(row, columns=[as_chat]) == [{"messages": exchange("Warum?", "Darum eben.")}]


def test_columns_and_lists_of_strings_join_as_paragraphs(read):
    row = {"Title": "t", "sections": ["a", "b"]}
    assert read(row, columns=["text=title", "text=sections"]) == [{"text": "t\n\na\n\nb"}]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("body", "PART=COLUMN"),
        ("txt=body", "Did you mean text"),
        ("prompt=body", "name only prompt"),
        ("text=bdy", "no column bdy, only body"),
    ],
)
def test_a_wrong_mapping_is_explained(read, columns, message):
    with pytest.raises(CompanionError, match=message):
        read({"body": "a"}, columns=[columns])


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (
            {"context": "Paris is big.", "question": "Who?", "answers": [{"text": "Paris"}]},
            "answers",
        ),
        ({"title": "Hi", "body": "A post.", "comments": [{"text": "First"}]}, "body"),
        ({"user": "alice", "input": "2+2?", "output": "4"}, "the name of whoever"),
    ],
)
def test_a_row_is_not_mistaken_for_one_of_its_details(tmp_path, row, key):
    with pytest.raises(CompanionError, match=key):
        list(Source([str(write_jsonl(tmp_path / "a.jsonl", [row]))]).texts())


def test_stray_quotes_do_not_join_the_rows_of_a_tsv_in_silence(tmp_path):
    (tmp_path / "a.tsv").write_text('question\tanswer\n"Why\tso\nq\ta\nis 6"\tlong\n')
    source = Source([str(tmp_path / "a.tsv")])
    assert len(list(source.texts())) == 1
    assert "one row of 3 lines, from line 2" in source.findings()[0]


def test_a_template_with_no_place_for_tools_or_reasoning_gets_them_as_text(tmp_path, tokenizer):
    answer = ONE[1] | {"reasoning_content": "Hm.", "weight": 0.5}
    row = {"messages": [*SYSTEM, *USED, answer], "tools": [{"name": "add"}]}
    packed = pack(Source([str(write_jsonl(tmp_path / "a.jsonl", [row]))]), tokenizer, chat=True)
    assert tokenizer.decode(packed.tokens(0, len(packed)).tolist()) == (
        '<|system|>s\n\n<tools>[{"name": "add"}]</tools><|end|><|user|>q<|end|>'
        '<|assistant|><tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call><|end|>'
        "<|tool|>2<|end|><|assistant|><think>Hm.</think>a<|end|>"
    )
    for what in ("reasoning", "tool calls", "tools", 'a turn with a "weight"'):
        assert any(f"1 of 1 records have {what}" in line for line in packed.index["findings"])
