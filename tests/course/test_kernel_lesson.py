"""The lesson "Write a kernel" in Triton itself, and in the PyTorch that stands in for it.

Triton is only ever imported in a process of its own. It reads TRITON_INTERPRET as it is imported,
and PyTorch and DeepSpeed behave differently wherever they can find it.
"""

import ast
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nbclient import NotebookClient
from nbformat import v4

from companion.course.book import lesson
from companion.course.book.kernel import SECONDS_PER_CELL, own_kernel
from companion.course.checking import RESULT_KEY
from companion.course.comparing import same
from companion.course.exercises import kernel as exercises
from companion.course.exercises._kernel_launching import speaking
from companion.course.judging import cases_of, judge
from companion.course.trials import run
from tests.course.answers.kernel import python_but_not_triton
from tests.course.student import NOTEBOOKS, solved
from tests.course.test_exercises import answers_to

LESSON = NOTEBOOKS / "4-scale" / "kernel.ipynb"
PLANS = {"rmsnorm": exercises._plan_rmsnorm, "attention": exercises._plan_attention}
TARGETS = {  # Triton's backend, its name for the architecture, and the threads in a warp
    "gfx942": ("hip", "gfx942", 64),
    "gfx1100": ("hip", "gfx1100", 32),
    "gfx1201": ("hip", "gfx1201", 32),
    "sm90": ("cuda", 90, 32),
}
MATRIX_INSTRUCTIONS = {"gfx942": "v_mfma", "gfx1100": "v_wmma", "gfx1201": "v_wmma", "sm90": "mma"}


@pytest.fixture
def with_triton(tmp_path, monkeypatch):
    """The processes that the test starts can import Triton."""
    paths = [NOTEBOOKS.parent]
    if folder := os.environ.get("COMPANION_TEST_TRITON"):
        paths.append(tmp_path / "site-packages")  # by this name, a check knows it for a library
        paths[-1].symlink_to(Path(folder).absolute())
    elif not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed, and COMPANION_TEST_TRITON names no folder with it")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def in_a_process(function, *args):
    code = f"from tests.course.test_kernel_lesson import *; {function.__name__}(*{args!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def assert_right(name, kernel):
    """Launch it as the lesson does, and not through the check."""
    exercise = getattr(exercises, name)
    for case in cases_of(exercise):
        grid, arguments, constants = PLANS[name](*case.args.values())
        kernel[grid](*arguments.values(), **constants)
        expected = run(exercise, exercise.reference, case).value
        assert same(arguments["out_ptr"], expected, case.tolerance), (name, case.about)


def test_the_references_are_pytorchs_own_functions():
    judges = {
        "rmsnorm": lambda x, w, eps: torch.rms_norm(x.float(), w.shape, w.float(), eps),
        "attention": lambda q, k, v, _: torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=True
        ),
    }
    for name, theirs in judges.items():
        exercise = getattr(exercises, name)
        for case in cases_of(exercise):
            ours = run(exercise, exercise.reference, case).value
            assert same(ours.float(), theirs(*case.args.values()), case.tolerance), case.about


def test_every_right_answer_runs_in_the_lessons_pytorch():
    [cell] = [c for c in lesson.read(LESSON).cells if c.source.startswith("class Pointer")]
    names = {}
    exec("import itertools, torch\nfrom types import SimpleNamespace\n" + cell.source, names)
    tl = names["tl"] = names["in_pytorch"]
    for name in PLANS:
        answers = [answer for answer in answers_to(f"kernel.{name}") if not answer.says]
        for answer in [*answers, getattr(exercises, name).reference.func]:
            assert_right(name, tl.jit(speaking(tl, answer)))


@pytest.mark.slow
@pytest.mark.parametrize("status", ["passed", "not attempted"])
def test_the_lesson_runs_in_triton(status, with_triton, tmp_path):
    notebook = solved(LESSON) if status == "passed" else lesson.read(LESSON)
    if status == "passed":  # the race is otherwise left to a GPU
        notebook.cells.append(v4.new_code_cell("race(rows=2, tokens=3)"))
    else:  # once through the real model is enough
        sources = [cell.source for cell in notebook.cells]
        del notebook.cells[next(i for i, s in enumerate(sources) if "real_model()" in s) :]
    notebook.cells.append(v4.new_code_cell("assert tl.__name__ == 'triton.language'"))
    with own_kernel():
        NotebookClient(notebook, timeout=SECONDS_PER_CELL).execute(cwd=tmp_path)
    outputs = [output for cell in lesson.code_cells(notebook) for output in cell.outputs]
    results = [o.metadata[RESULT_KEY] for o in outputs if RESULT_KEY in o.get("metadata", {})]
    assert [result["status"] for result in results] == [status] * 3, results


def judge_the_answers_in_triton():
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl

    for name in PLANS:
        for answer in answers_to(f"kernel.{name}"):
            verdict = judge(getattr(exercises, name), triton.jit(speaking(tl, answer)))
            said = " ".join(verdict.diagnoses)
            assert verdict.status == ("failed" if answer.says else "passed"), (answer, said)
            assert all(phrase in said for phrase in answer.says or ()), (answer, said)
            print(answer.__name__)

    print(*judge(exercises.rmsnorm, triton.jit(speaking(tl, python_but_not_triton))).diagnoses)


@pytest.mark.slow
def test_answers_get_the_same_verdicts_in_triton_and_none_ends_the_process(with_triton):
    *judged, only_triton_sees = in_a_process(judge_the_answers_in_triton)
    assert {"by_rsqrt", "far_outside", "in_columns", "accumulator_not_rescaled"} < set(judged)
    assert only_triton_sees.startswith("Triton itself cannot run your kernel")


@pytest.mark.slow
def test_a_solved_copy_gets_full_marks_with_triton(with_triton, tmp_path):
    lesson.write(tmp_path / LESSON.name, solved(LESSON))
    command = [sys.executable, "-m", "companion", "check", tmp_path / LESSON.name, "--json"]
    report = subprocess.run([*command, "--timeout", "600"], capture_output=True, text=True)
    assert report.stdout.count('"status": "passed"') == 3, report.stdout + report.stderr


def compile_for_gpus(file):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def build(kernel, target, dtype, constants):
        kinds = {"eps": "fp32", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")
        signature = {
            name: f"*{dtype}" if name.endswith("_ptr") else kinds.get(name, "i32")
            for name in kernel.arg_names
        }
        source = ASTSource(kernel, signature, constants)
        built = triton.compile(source, target=GPUTarget(*TARGETS[target]))
        binary, text = ("cubin", "ptx") if target == "sm90" else ("hsaco", "amdgcn")
        assert built.asm[binary].startswith(b"\x7fELF")
        assert target.replace("sm", "sm_") in built.asm[text]
        assert built.metadata.shared <= 64 * 1024, "More shared memory than a compute unit has."
        return built.asm[text]

    kernels = runpy.run_path(file)
    # The constants with which the lesson runs the real model in float32, and races in float16.
    launches = [
        ("gate_kernel", "fp32", {"BLOCK": 4}),
        ("solution_rmsnorm_kernel", "fp32", {"BLOCK": 1024}),
        ("solution_rmsnorm_kernel", "fp16", {"BLOCK": 4096}),
        ("solution_attention_kernel", "fp32", {"d": 64, "BLOCK": 32}),
        ("solution_attention_kernel", "fp16", {"d": 64, "BLOCK": 64}),
    ]
    assert {name for name, *_ in launches} == {name for name in kernels if name.endswith("kernel")}
    for target in TARGETS:
        texts = [build(kernels[name], target, *rest) for name, *rest in launches]
        assert MATRIX_INSTRUCTIONS[target] in texts[-1], "Attention should use the matrix units."
        print(target)
    # What a reader with a GPU is given for an exercise that they skip.
    build(exercises.rmsnorm.reference.in_triton, "gfx942", "fp16", {"BLOCK": 1024})
    build(exercises.attention.reference.in_triton, "gfx942", "fp16", {"d": 64, "BLOCK": 32})


@pytest.mark.slow
def test_the_lessons_kernels_compile_for_amd_and_nvidia(with_triton, tmp_path):
    cells = [c for c in lesson.code_cells(lesson.read(LESSON)) if not lesson.tagged(c, "exercise")]
    kernels = [
        ast.unparse(node)
        for cell in cells
        for node in ast.parse(cell.source).body
        if isinstance(node, ast.FunctionDef) and ast.unparse(node).startswith("@triton.jit")
    ]
    file = tmp_path / "kernels.py"
    file.write_text("\n\n".join(["import triton\nimport triton.language as tl", *kernels]))
    assert in_a_process(compile_for_gpus, str(file)) == ["gfx942", "gfx1100", "gfx1201", "sm90"]
