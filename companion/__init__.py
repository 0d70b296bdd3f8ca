"""The model, tokenizers and trainers behind the course *Build a Llama*."""

from companion.errors import CompanionError
from companion.launch import Run, launch
from companion.processes import share_the_cores

__all__ = ["CompanionError", "Run", "launch"]

share_the_cores()
