"""IREE's runtime, which only a program without native host code for this machine needs."""

from typing import Any

from tilewright_runtime.errors import LoadError


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        try:
            from iree.runtime import _binding
        except ImportError as error:
            raise LoadError(
                "a program for HIP or Vulkan, a split one, or one from an earlier release needs "
                "IREE's runtime; install Tilewright's with its extra `iree`, as in pip install "
                "'./runtime[iree]'"
            ) from error
        # Objects that are alive at exit on purpose would be reported as leaks.
        _binding.disable_leak_checker()
        setattr(self, name, found := getattr(_binding, name))
        return found


hal: Any = _OnFirstUse()
