"""A forked child has none of the threads that JAX had started, and would wait for them for ever."""

import os
from pathlib import Path

_parent_had_threads = _is_orphaned = False


def refuse_if_forked() -> None:
    if _is_orphaned:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started. Start workers with "
            "multiprocessing.get_context('spawn'), or use threads"
        )


def _before() -> None:
    # JAX has no public way to ask whether it has started, but Linux names its threads.
    global _parent_had_threads
    _parent_had_threads = any(map(_is_xlas, Path("/proc/self/task").glob("*/comm")))


def _is_xlas(name: Path) -> bool:
    try:
        return b"XLA" in name.read_bytes()
    except OSError:  # the thread has just ended
        return False


def _in_child() -> None:
    global _is_orphaned
    _is_orphaned |= _parent_had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
