"""Locks for state that a forked process inherits."""

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """A child finds it open, since the thread that held it is not there to release it."""
    lock = threading.Lock()

    def reopen() -> None:
        if lock.locked():
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reopen)
    return lock
