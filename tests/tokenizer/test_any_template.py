"""From a file to the ids, through any template. Transformers is the judge."""

import itertools
import json
import re
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from companion.data.pack import pack
from companion.data.sources import Source
from companion.errors import CompanionError
from tests.helpers import exchange, write_jsonl
from tests.tokenizer import templates
from tests.tokenizer.templates import FAMILIES, with_template

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
# The makers' own templates, which TRL ships.
REAL = "llama3_1 qwen2_5 qwen3 qwen3_5_think mistral_v3 gemma3 olmo3_instruct olmo3_think gptoss"
REAL += " deepseek_r1_distill phi3"


def tool(name):
    function = {"name": name, "description": "The café's <b> weather", "parameters": PARAMETERS}
    return {"type": "function", "function": function}


def calling(name, city):
    call = {"name": name, "arguments": {"city": city}}
    calls = [{"type": "function", "id": "abcdefghi", "function": call}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text):
    return {"role": "tool", "content": text, "tool_call_id": "abcdefghi"}


@st.composite
def conversations(draw):
    """Each text has a word of its own: `Ask3z` is context, and `Say4z` is the assistant's."""
    numbers = itertools.count()

    def text(kind, may_be_empty=True):
        if may_be_empty and draw(st.integers(0, 9)) == 0:
            return ""
        return f"{kind}{next(numbers)}z" + draw(st.sampled_from(["", " é 你好", ' "a"\nb', " "]))

    def thinking(turn):
        how = draw(st.sampled_from(["none", "none", "tags", "key"]))
        if how == "tags" and "tool_calls" not in turn:
            return turn | {"content": f"<think>{text('Say', False)}</think>{turn['content']}"}
        return turn | {"reasoning_content": text("Say", False)} if how == "key" else turn

    messages = [{"role": "system", "content": text("Ask")}] if draw(st.booleans()) else []
    tools = [tool(f"Ask{next(numbers)}z")] if draw(st.booleans()) else None
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": text("Ask")})
        if tools and draw(st.booleans()):
            call = calling(f"Say{next(numbers)}z", text("Say"))
            messages += [thinking(call), result(text("Ask"))]
        messages.append(thinking({"role": "assistant", "content": text("Say")}))
    return {"messages": messages, "tools": tools}


def packed_rows(folder, tokenizer, *records, **options):
    """Each row's ids and mask, and what the user was told."""
    source = Source([str(write_jsonl(folder / "chats.jsonl", records))], **options)
    packed = pack(source, tokenizer, chat=True)
    spans = zip(packed.row_starts, packed.row_starts + packed.lengths, strict=True)
    rows = [(packed.tokens(*span).tolist(), packed.mask(*span).tolist()) for span in spans]
    return rows, " ".join(packed.index["findings"])


def trained(tokenizer, row):
    return tokenizer.decode([token for token, is_trained in zip(*row, strict=True) if is_trained])


def words(kind, text):
    return set(re.findall(rf"{kind}\d+z", text))


@pytest.fixture(scope="module", params=[*FAMILIES, *REAL.split()])
def family(request, tokenizer, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("family")
    real = files("trl") / "chat_templates" / f"{name}.jinja"
    ours = with_template(tokenizer, FAMILIES.get(name) or real.read_text(encoding="utf-8"), folder)
    return name, folder, ours, AutoTokenizer.from_pretrained(folder)


@given(record=conversations())
def test_transformers_ids_no_text_lost_and_exactly_the_answers_trained(family, record):
    name, folder, ours, theirs = family
    messages, tools = record["messages"], record["tools"]

    def their_text(turns, **options):
        return theirs.apply_chat_template(turns, tools=tools, tokenize=False, **options)

    try:
        rows, told = packed_rows(folder, ours, record)
    except CompanionError as error:
        assert "chats.jsonl, line 1" in str(error)
        try:  # and it is not refused for nothing
            lost = words("(?:Ask|Say)", json.dumps(record)) - words(
                "(?:Ask|Say)", their_text(messages)
            )
        except Exception:
            return
        assert lost, error
        return

    everything = " ".join(ours.decode(ids) for ids, _ in rows)
    answers = " ".join(trained(ours, row) for row in rows)
    assert words("Ask", everything) == words("Ask", json.dumps(record))
    assert words("Say", answers) == words("Say", json.dumps(record))
    assert not words("Ask", answers)
    for word in words("Say", answers):
        assert answers.count(word) == 1

    if "no place" in told:  # the template would have dropped something, which is now text
        return
    if "a row for each answer" in told or everything != their_text(messages):
        turns = [i for i, turn in enumerate(messages) if turn["role"] == "assistant"]
        prompts = [their_text(messages[:i], add_generation_prompt=True) for i in turns]
        for ids, mask in rows:  # the model is trained on a prompt that it would really be given
            before = ours.decode(ids[: mask.index(True)])
            assert any(re.fullmatch(r"(<think>\s*)?", p.removeprefix(before)) for p in prompts)
        lost = words("(?:Ask|Say)", everything) - words("(?:Ask|Say)", their_text(messages))
        moved = not all(their_text(messages).startswith(prompt) for prompt in prompts)
        assert lost or moved  # or else one row would have done
        return
    [(ids, mask)] = rows
    expected = theirs.apply_chat_template(
        messages, tools=tools, return_assistant_tokens_mask=name in FAMILIES
    )
    assert ids == expected["input_ids"]
    if name in FAMILIES:
        assert mask == expected["assistant_masks"]


@pytest.mark.parametrize("template", [templates.STRIPS_THINKING, templates.QWEN_3])
@pytest.mark.parametrize(
    "answer",
    [{"content": "<think>2 and 2</think>4"}, {"content": "4", "reasoning_content": "2 and 2"}],
)
def test_reasoning_is_trained_though_the_template_strips_it(tokenizer, tmp_path, template, answer):
    """Fault 32."""
    ours = with_template(tokenizer, template, tmp_path)
    first = [{"role": "user", "content": "Sum?"}, {"role": "assistant", **answer}]
    rows, _ = packed_rows(tmp_path, ours, {"messages": first + exchange("Sure?", "Yes")})
    assert re.fullmatch(r"<think>\s*2 and 2\s*</think>\s*4<\|\w+\|>", trained(ours, rows[0]))
    assert "Yes" in trained(ours, rows[1]) and "2 and 2" not in ours.decode(rows[1][0])


def test_the_system_text_is_where_it_will_be_in_a_prompt(tokenizer, tmp_path):
    """Fault 33."""
    ours = with_template(tokenizer, templates.MISTRAL, tmp_path)
    turns = [{"role": "system", "content": "Be brief."}, *exchange("a", "b"), *exchange("c", "d")]
    rows, _ = packed_rows(tmp_path, ours, {"messages": turns})
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert [trained(ours, row) for row in rows] == ["b<|endoftext|>", "d<|endoftext|>"]
    for (ids, mask), count in zip(rows, (2, 4), strict=True):
        prompt = theirs.apply_chat_template(turns[:count], add_generation_prompt=True)["input_ids"]
        assert ids[: mask.index(True)] == prompt and "Be brief." in ours.decode(prompt)


@pytest.mark.parametrize(
    "first",
    [
        "{% if tools is not none %}Tools!{% endif %}{% if documents is none %}None.{% endif %}",
        "{{ strftime_now('%Y') }}",
        "{{ {'b': 'é <&>', 'a': 1} | tojson }}{{ [1, 2] | tojson(separators=(',', ':')) }}",
    ],
)
def test_a_template_has_the_environment_that_transformers_gives_it(tokenizer, tmp_path, first):
    """Fault 34."""
    ours = with_template(tokenizer, first + tokenizer.chat_template, tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(exchange("a", "b"))
    assert ours.encode_chat(exchange("a", "b"))[0] == theirs["input_ids"]


@pytest.mark.parametrize("spell", [list, json.dumps])
@pytest.mark.parametrize("apart", [False, True], ids=["one template", "one for tools"])
def test_tools_go_through_the_models_own_template(tokenizer, tmp_path, spell, apart):
    """Fault 35."""
    ours = with_template(tokenizer, templates.LLAMA_3, tmp_path)
    if apart:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "chat_template.jinja").rename(
            tmp_path / "additional_chat_templates/tool_use.jinja"
        )
        (tmp_path / "chat_template.jinja").write_text(tokenizer.chat_template)
        ours = templates.load_tokenizer(tmp_path)
    ask, answer = exchange("Warm?", "Yes.")
    turns, tools = [ask, calling("weather", "Oslo"), result("21 C"), answer], [tool("weather")]
    [row], _ = packed_rows(tmp_path, ours, {"messages": turns, "tools": spell(tools)})
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(turns, tools=tools)
    assert row[0] == theirs["input_ids"]
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert trained(ours, row) == f"{call}<|eom|>Yes.<|eot|>"


def test_a_control_token_in_a_tools_text_stays_text(tokenizer, tmp_path):
    ours = with_template(tokenizer, templates.LLAMA_3, tmp_path)

    def control_tokens(text):
        turns = [*exchange("a", "b")[:1], calling("f", text), result(text)]
        [(ids, _)], _ = packed_rows(tmp_path, ours, {"messages": turns, "tools": [tool(text)]})
        assert ours.decode(ids).count(text) >= 3
        return [token for token in ids if token >= tokenizer.vocab_size]

    assert control_tokens("<|eot|>") == control_tokens("plain")


def test_a_row_that_the_template_refuses_is_a_bad_record(tokenizer, tmp_path):
    """Fault 36."""
    ours = with_template(tokenizer, templates.GEMMA, tmp_path)
    records = [{"messages": exchange(f"q{i}", "a")} for i in range(100)]
    records[41]["messages"].insert(0, {"role": "user", "content": "Hello?"})
    with pytest.raises(CompanionError, match=r"chats\.jsonl, line 42: .*must alternate.*skip-bad"):
        packed_rows(tmp_path, ours, *records)
    rows, told = packed_rows(tmp_path, ours, *records, skip_bad=True)
    assert len(rows) == 99 and "skipped 1 of 100" in told and "line 42" in told


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt"])
def test_text_that_is_already_in_the_template_is_refused(tokenizer, tmp_path, chat, name):
    """Fault 37."""
    ours = with_template(tokenizer, templates.QWEN_3, tmp_path)
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    (tmp_path / name).write_text(json.dumps({"text": text}) if "json" in name else text)
    with pytest.raises(CompanionError, match=r'(line|document) 1: .*already in.*"messages"'):
        pack(Source([str(tmp_path / name)]), ours, chat)
    (tmp_path / "about.txt").write_text(f"ChatML looks like this: {text}")
    assert len(pack(Source([str(tmp_path / "about.txt")]), ours)) > 0
