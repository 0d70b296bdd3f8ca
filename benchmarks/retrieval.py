"""The functions of the retrieval lesson, on XQuAD or any other file in SQuAD's layout.

python benchmarks/retrieval.py xquad.en.json [--sample N]

Every paragraph is a document, and every question searches them all. A chunk is right if it comes
from the question's own paragraph. The model answers a seeded sample from the best three fused
chunks, and again from none. Intervals are for 95%.
"""

import argparse
import ast
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from companion.course.book import lesson
from companion.data.task_layouts import Task
from companion.data.tasks import read_tasks
from companion.inference import load
from companion.inference.answers import exact_match, token_f1
from companion.inference.examination import bootstrap, with_interval

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "6-use" / "retrieval.ipynb"
DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
BATCH = 10


def lesson_functions() -> dict[str, Any]:
    """What the lesson defines, for a reader who typed in every solution."""
    names: dict[str, Any] = {"__name__": "retrieval"}
    for cell in lesson.code_cells(lesson.read(NOTEBOOK)):
        nodes = [node for node in ast.parse(cell.source).body if isinstance(node, DEFINITIONS)]
        exec(compile(ast.Module(list(nodes), []), NOTEBOOK.name, "exec"), names)
    for name in [name for name in names if name.startswith("solution_")]:
        names[name.removeprefix("solution_")] = names[name]
    return names


def report(name: str, scores: Sequence[float]) -> None:
    mean, low, high = with_interval(name, scores).values()
    print(f"{name}: {mean:.3f} ({low:.3f} to {high:.3f}), n = {len(scores)}", flush=True)


def answers(ours: dict[str, Any], tasks: list[Task], shown: list[list[str]]) -> list[Any]:
    writer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = [task.question for task in tasks]
    batches = (slice(start, start + BATCH) for start in range(0, len(tasks), BATCH))
    return [reply for b in batches for reply in ours["respond"](writer, questions[b], shown[b])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--sample", type=int, default=100)
    options = parser.parse_args()
    ours, tasks = lesson_functions(), read_tasks(options.file, with_choices=False)
    passages, origins = ours["cut"]({task.passage: task.passage for task in tasks})
    print(f"{len(set(origins))} paragraphs, {len(passages)} chunks")

    orders = ours["search"]([task.question for task in tasks], passages, ours["Encoder"]())
    for engine, order in orders.items():
        right = [
            [passages[i] for i in top if origins[i] == task.passage]
            for task, top in zip(tasks, order[:, :5].tolist(), strict=True)
        ]
        report(f"{engine}, recall at 5", [bool(chunks) for chunks in right])
        spans = (" ".join(task.answers[0].split()) for task in tasks)
        holds = [any(span in c for c in chunks) for span, chunks in zip(spans, right, strict=True)]
        report(f"{engine}, and the chunk holds the answer", holds)

    sample = random.Random(0).sample(range(len(tasks)), options.sample)
    asked, top = [tasks[q] for q in sample], orders["fused"][sample, :3].tolist()
    shown = [[passages[i] for i in numbers] for numbers in top]
    replies = {"without": answers(ours, asked, [[] for _ in asked])}
    replies["with"] = answers(ours, asked, shown)
    for metric in (exact_match, token_f1):
        scores = {}
        for name, written in replies.items():
            pairs = zip(asked, written, strict=True)
            scores[name] = [max(metric(text, a) for a in task.answers) for task, (text, _) in pairs]
            report(f"{metric.__name__} {name} retrieval", scores[name])
        gains = [a - b for a, b in zip(scores["with"], scores["without"], strict=True)]
        print("  paired gain: {:.3f} to {:.3f}".format(*bootstrap(gains, [1] * len(gains))))

    verdicts, own, checked = Counter[str](), [], []
    for task, (text, cited), sources, numbers in zip(
        asked, replies["with"], shown, top, strict=True
    ):
        verdict, source = ours["verify"](task.question, text, cited, sources)
        good = [n for n, i in enumerate(numbers, 1) if origins[i] == task.passage]
        verdicts[verdict] += 1
        own.append(cited in good)
        checked += [source in good] if source else []
    print(dict(verdicts))
    report("the model cites the right paragraph", own)
    if checked:
        report("so does a citation that `verify` keeps", checked)


if __name__ == "__main__":
    main()
