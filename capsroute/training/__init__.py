"""Training: the loop, the files of a run, evaluation and figures."""

from .runs import Run, load_run

__all__ = ["Run", "load_run"]
