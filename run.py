"""Install the course into .venv, then run it. Needs only Python's standard library.

python run.py         train your first Llama, and render the book
python run.py lab     work through the lessons in JupyterLab
python run.py book    read the book, with every lesson's outputs
python run.py test    check the project
"""

# Keep this file valid in every Python back to 2.7, so that an old one reaches the advice below.
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.stderr.write(
        "Build a Llama needs Python 3.11 or later, and this is Python "
        + sys.version.split()[0]
        + ".\nIf you have a newer one, name it: python3.12 run.py (on Windows: py -3.12 run.py)."
        + "\nOr get one from https://www.python.org/downloads/ or with: "
        + "conda create -n llama python=3.12\n"
    )
    sys.exit(2)

if __name__ == "__main__":
    import runpy
    from pathlib import Path

    sys.path.insert(0, str(Path(__file__).resolve().parent))
    runpy.run_module("tools.bootstrap", run_name="__main__")
