"""`python -m companion.course.book` is another name for the checkout's `python -m tools`."""

import runpy
import sys
from importlib import import_module

from companion.console import note

if __name__ == "__main__":
    try:
        import_module("tools.bootstrap")
    except ModuleNotFoundError:
        note("Error: Run this in the course's folder, the one that holds _toc.yml.")
        sys.exit(2)
    runpy.run_module("tools", run_name="__main__")
