"""Keeps a forked child away from the GPUs, whose drivers do not survive a fork."""

import os

from tilewright_runtime.errors import LoadError

_has_used_gpu = _has_lost_gpus = False


def has_lost_gpus() -> bool:
    """Whether this process was forked from one that had used a GPU."""
    return _has_lost_gpus


def claim_gpus() -> None:
    """Must precede each use of a GPU."""
    global _has_used_gpu
    if _has_lost_gpus:
        raise LoadError(
            "a GPU's driver does not survive a fork, and the parent process has used one; "
            "start workers with multiprocessing's method 'spawn'"
        )
    _has_used_gpu = True


def _after_fork() -> None:
    global _has_lost_gpus
    _has_lost_gpus = _has_used_gpu


os.register_at_fork(after_in_child=_after_fork)
