"""What a check says of mistakes that no catalogue lists, and how it treats a learner."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

from companion import course
from companion.course import checking
from companion.course.axes import Axes
from companion.course.exercise import Case, Exercise, find_exercise
from companion.course.judging import UNNAMED, judge
from companion.course.properties import causal
from companion.errors import CompanionError
from companion.model.llama import RMSNorm

AXES = Axes(B=2, T=5, D=9)


def exercise(reference, *cases, **options):
    return Exercise(
        title="test", reference=reference, cases=lambda: cases, flawed=None, mistakes={}, **options
    )


def said(task, answer):
    verdict = judge(task, answer)
    assert verdict.status == "failed"
    return " ".join(verdict.diagnoses)


def total(x):
    return x.cumsum(1)


RUNNING_SUM = exercise(
    total, Case("noise", {"x": AXES.randn("B T D")}, AXES), properties=[causal()]
)


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        (lambda x: None, "Is a `return` missing"),
        (lambda x: (total(x), x), "type `tuple`"),
        (lambda x: total(x).numpy(), "type `ndarray`"),
        (lambda x: total(x).mT, "(B=2, D=9, T=5) and should have (B=2, T=5, D=9). T and D are sw"),
        (lambda x: x.sum(1), "lost T"),
        (lambda x: total(x).flatten(1), "reshape"),
        (lambda x: total(x).double(), "float64"),
        (lambda x: -total(x), "wrong sign"),
        (lambda x: total(x) / 3, "1/√D"),
        (lambda x: total(x) + 1, "too large by 1"),
        (lambda x: total(x).sqrt(), "NaN"),
        (lambda x: total(x).flip(2), "wrong places"),
        (lambda x: x.flip(1).cumsum(1).flip(1), "not causal"),
        (lambda x: x.cumsum_(1), "modifies its input `x`"),
        (lambda x: total(x.detach()), "no gradient reaches `x`"),
        (lambda x: total(x + x.detach()) / 2, "the gradient for `x` is not"),
        (lambda x: x - x.mean(-1), "keepdim"),
        (lambda x: x.long().softmax(1), "raises an exception"),  # torch's NotImplementedError
        (lambda: 0, "same `def` line"),
        (lambda x: total(x).tanh(), UNNAMED),
        (3, "function itself"),
    ],
)
def test_general_diagnoses(answer, phrase):
    assert phrase in said(RUNNING_SUM, answer)


def test_a_property_can_fail_an_answer_that_knows_the_cases_by_heart():
    memorised = total(RUNNING_SUM.cases()[0].args["x"])

    def answer(x):
        return total(x) if torch.equal(total(x), memorised) else -total(x)

    assert "not causal" in said(RUNNING_SUM, answer)


def test_an_exception_is_shown_at_the_learners_line_with_its_shapes():
    def answer(x):
        weight = torch.ones(4, 7)
        return nn.functional.linear(x, weight)

    crash = judge(RUNNING_SUM, answer).crash
    assert (crash.function, crash.code) == ("answer", "return nn.functional.linear(x, weight)")
    assert "x (B=2, T=5, D=9)\nweight (4, 7)" in crash.draw(AXES).text


def count_pairs(ids):
    return dict(Counter(pairwise(ids)))


def test_plain_python():
    task = exercise(count_pairs, Case("a list", {"ids": [1, 2, 1, 2, 3]}), seconds=0.2)
    assert judge(task, lambda ids: Counter(pairwise(ids))).status == "passed"
    assert "lacks the key `(2, 3)`" in said(task, lambda ids: count_pairs(ids[:-1]))
    assert "modifies" in said(task, lambda ids: [count_pairs(ids), ids.clear()][0])
    assert "past the end" in said(task, lambda ids: [ids[i + 1] for i in range(len(ids))])
    verdict = judge(task, lambda ids: dict.fromkeys(pairwise(ids), 1))
    assert "`ids=[1, 2, 1, 2, 3]`" in verdict.evidence

    def endless(ids):
        while ids:
            ids = ids[:]

    assert "does not finish" in said(task, endless)


NORM = exercise(
    RMSNorm,
    Case("noise", {"x": AXES.randn("B T D")}, AXES, init=(9, 1e-5)),
    at_start=lambda norm: None if (next(norm.parameters()) == 1).all() else "Start at 1.",
)


def norm_class(make, gain=True):
    class Norm(nn.Module):
        def __init__(self, dim, eps):
            super().__init__()
            self.weight = make(dim)

        def forward(self, x):
            return nn.functional.rms_norm(x, x.shape[-1:], self.weight if gain else None, 1e-5)

    return Norm


def test_modules_get_our_weights():
    def ones(dim):
        return nn.Parameter(torch.ones(dim))

    assert judge(NORM, norm_class(ones)).status == "passed"
    assert judge(NORM, lambda dim, eps: None).status == "failed"
    assert judge(NORM, norm_class(ones, gain=False)).status == "failed"
    assert "nn.Parameter" in said(NORM, norm_class(torch.ones))
    assert "shape (1,)" in said(NORM, norm_class(lambda dim: ones(1)))
    assert "Start at 1" in said(NORM, norm_class(lambda dim: nn.Parameter(torch.zeros(dim))))
    assert "no gradient" in said(NORM, norm_class(lambda dim: ones(dim).requires_grad_(False)))


def test_a_lone_parameter_may_have_another_name():
    class Wrapped(nn.Module):
        def __init__(self, dim, eps):
            super().__init__()
            self.inner = nn.RMSNorm(dim, eps)

        def forward(self, x):
            return self.inner(x)

    assert judge(NORM, Wrapped).status == "passed"


def test_a_module_with_no_parameters_yet_is_not_attempted():
    class Stub(nn.Module):
        def __init__(self, dim, eps):
            super().__init__()

        def forward(self, x):
            raise NotImplementedError("Your code goes here")

    assert judge(NORM, Stub).status == "not attempted"


def test_observe_compares_a_random_result_by_its_frequencies():
    def frequencies(draw, p):
        return torch.stack([draw(p) for _ in range(1000)]).flatten().bincount(minlength=2) / 1000

    case = Case("a coin", {"p": torch.tensor([0.2, 0.8])}, tolerance=0.08)
    task = exercise(lambda p: p.multinomial(1), case, observe=frequencies)
    assert judge(task, lambda p: (p.cumsum(0) < torch.rand(())).sum()).status == "passed"
    assert judge(task, lambda p: p.argmax()).status == "failed"


def test_a_broken_reference_is_not_blamed_on_the_learner():
    with pytest.raises(RuntimeError, match="The reference fails"):
        judge(replace(RUNNING_SUM, reference=lambda x: x[9]), total)


def fused(q, k, v):
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_check_returns_the_learners_version_only_if_it_passed(capsys):
    reference = find_exercise("attention.attend").reference
    state = torch.get_rng_state()
    assert course.check("attention.attend", fused) is fused
    assert "Passed" in capsys.readouterr().out
    assert course.check("attention.attend", lambda q, k, v: None) is reference
    assert "Not yet" in capsys.readouterr().out
    assert torch.equal(state, torch.get_rng_state())


def test_the_courses_own_versions_never_pass_for_the_learners(capsys, monkeypatch):
    monkeypatch.setattr(checking, "_solutions", {})
    course.check_solution("attention.attend", fused)
    assert capsys.readouterr().out == ""
    for ours in (fused, find_exercise("attention.attend").reference):
        course.check("attention.attend", ours)
        assert "Not attempted" in capsys.readouterr().out


def test_a_wrong_solution_raises():
    with pytest.raises(AssertionError, match="average the keys"):
        course.check_solution("attention.attend", lambda q, k, v: fused(q, k, k))


def test_the_learners_text_is_escaped(monkeypatch):
    def answer(q, k):
        raise ValueError("<img src=x> `<b>`")

    cards = []
    monkeypatch.setattr(checking, "publish", lambda card, metadata: cards.append(card.html))
    course.check("attention.scores", answer)
    assert "&lt;img src=x&gt;" in cards[0] and "<img" not in cards[0] and "<b>`" not in cards[0]


def test_a_mistyped_name_is_corrected():
    with pytest.raises(CompanionError, match=r"Did you mean attention\.attend"):
        course.check("attention.atend", fused)


def test_the_example_in_the_manual_works():
    manual = (Path(__file__).parents[2] / "book" / "writing.md").read_text(encoding="utf-8")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", manual, flags=re.DOTALL):
        exec(re.sub(r".*course\.check.*", "", code), names)
    assert judge(names["softmax"], names["my_softmax"]).status == "not attempted"
    assert judge(names["softmax"], names["solution_softmax"]).status == "passed"
    assert judge(names["softmax"], names["by_logsumexp"]).status == "passed"
    assert "runs over the tokens" in said(names["softmax"], names["down_the_columns"])
