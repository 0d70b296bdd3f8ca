"""Multiple choice and written answers, through Python and through `companion eval`."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from companion.inference import (
    Sampling,
    answers,
    evaluate_answers,
    evaluate_choices,
    generate,
    load,
)
from companion.inference import choices as likelihood
from companion.model import save_model
from companion.tokenizer import save_tokenizer
from tests.helpers import exchange, random_llama, story_texts, write_jsonl

WORDS = " ".join(story_texts(8)).split()


def words(start, count):
    return " ".join(WORDS[start : start + count])


ROWS = [
    {
        "query": words(9 * i, 2 + i % 5),
        "choices": [words(200 + 7 * i + j, 1 + (i + j) % 3) for j in range(2 + i % 3)],
        "gold": i % 2,
    }
    for i in range(12)
]


@pytest.fixture(scope="module")
def loaded(model_folder):
    return load(model_folder, "cpu")


@pytest.fixture(scope="module")
def roomy(tokenizer):
    return random_llama(vocab_size=tokenizer.vocab_size, max_seq_len=512), tokenizer


@torch.no_grad()
def in_one_pass(model, prompt, ending):
    ids = torch.tensor([*prompt, *ending])
    each = model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
    return each[len(prompt) - 1 :].sum().item()


tokens = st.lists(st.integers(0, 2), min_size=1, max_size=7)


@settings(max_examples=25)
@given(tokens, st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=3)), max_size=5))
def test_sharing_the_cache_changes_no_score(loaded, stem, questions):
    pairs = [(stem[1:] + prompt, end) for prompt, endings in questions for end in endings]
    expected = [in_one_pass(loaded[0], *pair) for pair in pairs]
    for most_tokens in (4096, 20):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(likelihood, "MOST_TOKENS", most_tokens)
            assert likelihood.log_likelihoods(loaded[0], pairs) == pytest.approx(expected, abs=1e-4)


def test_the_examples_and_each_prompt_are_read_once(roomy):
    model, tokenizer = roomy
    counts = []
    count = model.model.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    with count:
        items = evaluate_choices(*roomy, ROWS[:6], shots=6, shots_from=ROWS[6:]).items
    assert sum(counts) < 0.5 * sum(len(tokenizer.encode(item["prompt"])) for item in items)


def test_the_command_scores_the_query_the_cue_and_the_choice(cli, tmp_path, model_folder, loaded):
    model, tokenizer = loaded
    path, saved = write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "new" / "items.jsonl"
    command = ("eval", model_folder, "--choices", path, "--limit", 9, "--device", "cpu")
    scores = json.loads(cli(*command, "--json", "--save", saved).out)
    items = [json.loads(line) for line in saved.read_bytes().splitlines()]

    right = {"acc": 0, "acc_norm": 0}
    for row, item in zip(ROWS[:9], items, strict=True):
        prompt = tokenizer.encode(row["query"] + "\nAnswer:")
        totals = [in_one_pass(model, prompt, tokenizer.encode(f" {c}")) for c in row["choices"]]
        assert item["log_likelihoods"] == pytest.approx(totals, abs=1e-4)
        lengths = torch.tensor([len(choice) for choice in row["choices"]])
        right["acc"] += int(torch.tensor(totals).argmax()) == row["gold"]
        right["acc_norm"] += int((torch.tensor(totals) / lengths).argmax()) == row["gold"]
    for name, count in right.items():
        assert scores[f"{name}_low"] < scores[name] == count / 9 < scores[f"{name}_high"]
    assert (scores["n"], scores["cropped"]) == (9, 0)
    assert f"acc          {scores['acc']:.3f} (95% interval" in cli(*command).out

    again = cli(*command, "--save", path)
    assert (again.code, "already exists" in again.err) == (2, True)
    assert len(path.read_bytes().splitlines()) == len(ROWS)


def test_the_scores_of_a_text_have_their_intervals_on_a_further_line(cli, model_folder, text_file):
    scores = json.loads(cli("eval", model_folder, "--text", text_file, "--json").out)
    *lines, intervals = cli("eval", model_folder, "--text", text_file).out.splitlines()
    assert lines == [
        f"loss           {scores['loss']:.4f} nats, over {scores['tokens']:,} tokens",
        f"perplexity     {scores['perplexity']:.2f}",
        f"bits per byte  {scores['bits_per_byte']:.4f}",
    ]
    assert intervals.startswith(f"95% intervals  {scores['loss_low']:.4f} to ")


def test_no_example_is_the_question_or_shares_its_passage(roomy):
    rows = [{"question": f"q{i}?", "context": f"p{i // 2}.", "answer": f"a{i}"} for i in range(8)]
    rows.append({"query": "Question:  Q0", "answer": "a0"})
    for seed in range(3):
        items = evaluate_answers(*roomy, rows, shots=5, seed=seed, max_new_tokens=1).items
        for i, item in enumerate(items[:8]):
            assert item["prompt"].count("\nAnswer: a") == 5
            assert f"a{i}" not in item["prompt"]
            assert item["prompt"].count(f"p{i // 2}.") == 1


def test_examples_come_from_the_questions_own_subject(roomy):
    rows = [row | {"subject": "xy"[i % 2]} for i, row in enumerate(ROWS)]
    first = evaluate_choices(*roomy, rows, shots=5, limit=1).items[0]
    assert all(
        f"{row['query']}\nAnswer: {row['choices'][0]}" in first["prompt"] for row in rows[2::2]
    )


def test_what_does_not_fit_is_cropped_and_counted(loaded, capsys):
    model, tokenizer = loaded
    long = {"query": words(0, 90), "choices": ["it", words(100, 60)], "gold": 0}
    result = evaluate_choices(*loaded, [ROWS[0], long], shots=5, shots_from=ROWS[1:])
    assert [result.scores[key] for key in ("n", "cropped", "fewer_shots")] == [2, 1, 2]
    assert "1 of 2 questions lost their start" in capsys.readouterr().err
    assert result.items[0]["shots"] > 0

    # A model with no opinion gives every token the same score, so a total counts its tokens.
    flat = random_llama(vocab_size=tokenizer.vocab_size)
    torch.nn.init.zeros_(flat.lm_head.weight)
    totals = evaluate_choices(flat, tokenizer, [long]).items[0]["log_likelihoods"]
    counts = [len(tokenizer.encode(f" {choice}")) for choice in long["choices"]]
    assert counts[1] > model.config.max_seq_len
    assert totals == pytest.approx([n * in_one_pass(flat, [1], [1]) for n in counts])


@pytest.mark.parametrize("chat", [False, True])
def test_answers_are_the_greedy_text_in_any_batch(loaded, chat):
    rows = [{"query": row["query"], "answer": "two\nlines"} for row in ROWS[:5]]
    rows.append({"messages": exchange("Hi", "Hello") + exchange(words(0, 90), "no")})
    result = evaluate_answers(*loaded, rows, chat=chat, max_new_tokens=12)
    for item in result.items:
        alone = generate(*loaded, item["prompt"], Sampling(temperature=0, max_new_tokens=12))
        assert (item["answer"], item["unfinished"]) == (alone.text.strip(), alone.finish != "stop")
    assert [item["cropped"] for item in result.items] == [False] * 5 + [True]
    last = result.items[-1]["prompt"]
    assert words(85, 5) in (last[-1]["content"] if chat else last)


@pytest.mark.parametrize(
    ("references", "answer", "scores"),
    [
        (["4", "It is 4"], "It is 4.", {"exact_match": 1, "f1": 1, "rouge_l": 1}),
        (["4"], "It is 4.", {"exact_match": 0, "f1": 0.5, "rouge_l": 0.5, "number": 1}),
        (["So\n#### 5"], "It is 4.\nOr 5", {"exact_match": 0, "number": 1}),
    ],
)
def test_an_answer_ends_where_the_model_goes_on(roomy, monkeypatch, references, answer, scores):
    class Scripted(answers.Decoder):
        script = iter(roomy[1].encode("\n It is 4.\nOr 5\n\nQuestion: And 6?"))

        def _read(self, tokens):
            return torch.eye(self.vocab_size)[[next(self.script)]]

    monkeypatch.setattr(answers, "Decoder", Scripted)
    result = evaluate_answers(*roomy, [{"question": "2+2?", "answers": references}])
    assert (result.items[0]["answer"], result.scores["unfinished"]) == (answer, 0)
    assert {name: result.scores[name] for name in scores} == scores
    assert ("number_low" in result.scores) == ("number" in scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one of"),
        ("--text a.jsonl --choices a.jsonl", "exactly one of"),
        ("--text a.jsonl --limit 3", "--limit works only with --choices or --answers"),
        ("--choices a.jsonl --chat", "--chat works only with --answers"),
        ("--choices a.jsonl --documents line", "--documents works only with --text"),
        ("--choices a.jsonl --seed 0", "needs --shots"),
        ("--choices a.jsonl --limit 0", "--limit must be 1 or more"),
        ("--choices a.jsonl --shots 12", "Only 11 examples"),
        ("--choices a.jsonl --shots-from a.jsonl", "needs --shots"),
        ("--choices a.jsonl --template Q:", "needs {query}"),
        ("--choices a.jsonl --save .", "already exists"),
        ("--choices none.jsonl", "no data at none.jsonl"),
        ("--choices empty.csv", "holds no questions"),
        ("--choices prose.txt", "use --text"),
        ("--choices python-docs", "with --text"),
        ("--answers a.jsonl", 'no "question" with an "answer"'),
        ("--answers a.jsonl --columns answer=gold --max-new-tokens 0", "1 or more"),
        ("--answers a.jsonl --columns answer=gold --template {query}" + "~" * 99, "template alone"),
    ],
)
def test_mistakes_are_refused(cli, tmp_path, monkeypatch, model_folder, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "prose.txt").write_text(words(0, 50))
    outcome = cli("eval", model_folder, *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_damaged_weights_get_no_score(cli, tmp_path, tokenizer):
    model = random_llama(vocab_size=tokenizer.vocab_size)
    torch.nn.init.constant_(model.model.norm.weight, torch.nan)
    save_model(model, tmp_path)
    save_tokenizer(tokenizer, tmp_path)
    outcome = cli("eval", tmp_path, "--choices", write_jsonl(tmp_path / "a.jsonl", ROWS))
    assert (outcome.code, "damaged" in outcome.err) == (2, True)


def assert_same_items(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a["log_likelihoods"] == pytest.approx(b["log_likelihoods"], abs=1e-3)
        assert (a["acc"], a["acc_norm"]) == (b["acc"], b["acc_norm"])


@pytest.mark.slow
def test_every_item_equals_lm_evals(model_folder, loaded):
    """With lm-eval's own prompts for each layout, and its own cropping of a long question."""
    from lm_eval.tasks.hellaswag.utils import process_docs

    from benchmarks.evaluation import lm_eval_items

    plain = [*ROWS, {"query": words(0, 90), "choices": ["你好", "it was"], "gold": 1}]
    arc = [
        {"question": r["query"], "choices": {"text": r["choices"][:2], "label": ["1", "2"]}}
        | {"answerKey": "12"[r["gold"]]}
        for r in ROWS
    ]
    hellaswag = [
        {"activity_label": "Play", "ctx_a": f"[header] Go [title] {r['query']}", "ctx_b": "the Cat"}
        | {"endings": [f"[step] {c}" for c in r["choices"]], "label": str(r["gold"])}
        for r in ROWS
    ]
    mmlu = [
        {"question": r["query"], "choices": r["choices"][:2], "answer": r["gold"]} for r in ROWS
    ]
    arc_task = {
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "{{choices.text}}",
        "doc_to_target": "{{choices.label.index(answerKey)}}",
    }
    mmlu_task = {
        "doc_to_text": "{{question.strip()}}\nA. {{choices[0]}}\nB. {{choices[1]}}\nAnswer:",
        "doc_to_choice": ["A", "B"],
        "doc_to_target": "answer",
    }
    for rows, options, task in [
        (plain, {}, {}),
        (arc, {}, arc_task),
        (
            hellaswag,
            {"template": "{query}"},
            {"process_docs": process_docs, "doc_to_text": "query"},
        ),
        (mmlu, {"letters": True}, mmlu_task),
    ]:
        ours = evaluate_choices(*loaded, rows, **options).items
        assert_same_items(ours, lm_eval_items(model_folder, {"test": rows}, **task))

    shots = {"num_fewshot": 1, "fewshot_split": "dev"}
    assert_same_items(
        evaluate_choices(*loaded, ROWS[1:3], shots=1, shots_from=ROWS[:1]).items,
        lm_eval_items(model_folder, {"test": ROWS[1:3], "dev": ROWS[:1]}, **shots),
    )
