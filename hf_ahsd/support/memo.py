"""The one cache for what has been worked out about a model or a tokenizer."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from hf_ahsd.support.locks import fork_safe_lock

T = TypeVar("T")

#: For each owner and memo: the owner's state, and the value that was built for that state.
_kept: weakref.WeakKeyDictionary[object, dict[object, tuple[object, object]]]
_kept = weakref.WeakKeyDictionary()


class Memo(Generic[T]):
    """One kind of value, kept beside its owner and not in it, since no call may change a model.

    A value lives as long as its owner, and so must not refer to it.
    """

    def __init__(self) -> None:
        self._lock = fork_safe_lock()

    def get(self, owner: object, build: Callable[[], T], state: object = None) -> T:
        """The kept value, or a new one if the owner's `state` is not what it was."""
        with self._lock:
            values = _kept.setdefault(owner, {})
            if self not in values or values[self][0] != state:
                values.pop(self, None)  # so that a stale copy is freed before the next is built
                values[self] = state, build()
            return cast(T, values[self][1])
