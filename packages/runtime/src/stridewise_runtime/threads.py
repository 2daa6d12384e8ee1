"""The threads that CPU kernels run on: torch's own, in a forked child too."""

import os

import torch

from . import _torch

_is_safe_to_fork = False
_has_lost_threads = False


def cpu_context() -> tuple[int, int]:
    return (0, 1) if _has_lost_threads else (_torch.parallel_for_address(), torch.get_num_threads())


def _before_fork() -> None:
    """A child would wait for ever for OpenMP's threads, which it does not inherit. Both sides start new ones."""
    global _is_safe_to_fork
    _is_safe_to_fork = not _has_lost_threads and _torch.end_idle_threads()


def _in_child() -> None:
    global _has_lost_threads
    _has_lost_threads = not _is_safe_to_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
