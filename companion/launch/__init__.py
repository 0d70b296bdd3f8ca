"""Start a trainer, and watch it through its run folder."""

from companion.launch.handle import Run, launch

__all__ = ["Run", "launch"]
