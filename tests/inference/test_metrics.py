import json
import random
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.tasks.mlqa import utils as mlqa  # SQuAD's scorer, extended to other languages
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from companion.inference import answers as metrics
from companion.inference.examination import with_interval

WORDS = ["The", "a", "cat", "Cat,", "sat", "on", "it's", "3.5", "well-fed", "(an)", "\n"]
sentences = st.lists(st.sampled_from(WORDS), max_size=9).map(" ".join)


@given(sentences, sentences.map("cat {}".format))
def test_english_is_scored_as_squad_and_rouge_score_it(answer, reference):
    assert metrics.exact_match(answer, reference) == mlqa.exact_match_score(answer, reference, "en")
    assert metrics.exact_match(f"The {reference.upper()}!", reference) == 1
    f1 = mlqa.f1_score(answer, reference, "en")
    assert metrics.token_f1(answer, reference) == pytest.approx(f1)
    rouge = RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure
    assert metrics.rouge_l(answer, reference) == pytest.approx(rouge)


@given(
    st.text("猫坐在上。，x1 ", max_size=9),
    st.text("猫坐在上。，x1 ", max_size=9).map("猫{}".format),
)
def test_chinese_is_scored_as_mlqa_scores_it(answer, reference):
    assert metrics.token_f1(answer, reference) == pytest.approx(
        mlqa.f1_score(answer, reference, "zh")
    )


def test_each_chinese_character_is_a_word():
    answer, reference = "猫坐在ＧＰＵ上。", "在GPU上坐着一只猫"
    assert metrics.token_f1(answer, reference) == pytest.approx(2 * 5 / (5 + 8))
    assert metrics.rouge_l(answer, reference) == pytest.approx(2 * 3 / (5 + 8))
    assert metrics.exact_match("北京。", "北京") == 1
    assert metrics.rouge_l("किताब", "कातिब") == 0  # vowel signs do not split a word


@pytest.mark.parametrize("score", [metrics.exact_match, metrics.token_f1, metrics.rouge_l])
def test_silence_does_not_match_an_article_or_a_sign(score):
    assert (score("", "A"), score("a.", "A"), score("-", "+"), score("+", "+")) == (0, 1, 0, 1)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 eggs cost $1,234.50.", "1234.5"),
        ("so 9 * 2 = 18\n#### 18 in 2 days", "18"),
        ("#### Step 1\nAdd.\n#### Result\nIt is 7", "7"),
        ("16-3", "3"),
        ("a loss of -$5", "-5"),
        ("答案是−４个", "-4"),
        ("1, 2,3", "3"),
        ("about .5", "0.5"),
        ("It ends.5", "5"),
        ("3/4 of 18 m²? No, 1/2", "0.5"),
        (r"\boxed{72}", "72"),
    ],
)
def test_the_final_number(text, number):
    assert metrics.final_number(text) == Decimal(number)
    assert (metrics.same_number(text, number), metrics.same_number("none", number)) == (1, 0)


def test_every_gsm8k_solution_gives_its_own_number(real_data):
    for line in (real_data / "qa/gsm8k_test.jsonl").read_bytes().splitlines():
        solution = json.loads(line)["answer"]
        assert metrics.is_numeric(solution)
        assert metrics.final_number(solution) == int(solution.split("#### ")[1].replace(",", ""))
    assert not metrics.is_numeric("Super Bowl 50")


@given(st.integers(0, 300), st.integers(0, 300))
def test_a_rate_gets_wilsons_interval(right, wrong):
    scores = [1] * right + [0] * (wrong or not right)
    ours = with_interval("acc", scores)
    theirs = stats.binomtest(right, len(scores)).proportion_ci(method="wilson")
    assert (ours["acc_low"], ours["acc_high"]) == pytest.approx(tuple(theirs))


def test_partial_credit_gets_the_bootstraps_interval():
    rng = random.Random(0)
    scores = [rng.random() ** 4 for _ in range(80)]
    ours = with_interval("f1", scores)
    theirs = stats.bootstrap([scores], np.mean, method="percentile", rng=0).confidence_interval
    assert (ours["f1_low"], ours["f1_high"]) == pytest.approx(tuple(theirs), abs=0.004)


@pytest.mark.parametrize("scores", [[0.5], [0.0] * 40, [0.5] * 40, [0.4, 0.5]])
def test_little_evidence_never_gives_a_narrow_interval(scores):
    ours = with_interval("f1", scores)
    assert ours["f1_high"] - ours["f1_low"] > 0.08
