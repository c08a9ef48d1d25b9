"""Runs a file whose manifest says `has_unguarded_library`.

Such a library does not decline a call that autograd records or that interrupts another, so every
call goes through Python's checks. Its host code has no flag for a half-written state.
"""

from typing import Any

from tilewright_runtime.backends.native.library import Library
from tilewright_runtime.backends.native.runner import NativeRunner
from tilewright_runtime.backends.runner import FAILED_CALL
from tilewright_runtime.errors import RunError

# The end of the library's message when an allocation fails.
_NO_MEMORY = "bytes of memory are not available"


class _UnguardedLibrary(Library):
    def _describe_torch(self, torch: Any) -> None:
        self._kept.append(to_dlpack := torch._C._to_dlpack)
        self._set(to_dlpack=id(to_dlpack))


class UnguardedRunner(NativeRunner):
    _library_class = _UnguardedLibrary

    def direct_call(self, entry: str) -> None:
        return None

    def wrote_nothing(self, error: RunError) -> bool:
        text = str(error)
        return self._precedes_writes(text.startswith(FAILED_CALL) and not text.endswith(_NO_MEMORY))
