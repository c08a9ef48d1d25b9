"""Keeps `torch.compile` from tracing into the runtime, when a compiled function calls a program."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Method = TypeVar("_Method", bound=Callable[..., Any])

_pending: list[Callable[..., Any]] = []


def untraced(method: _Method) -> _Method:
    """Hides a method as `torch.compiler.disable` does, without torch or a cost for each call."""
    vars(method)["_torchdynamo_disable"] = True  # the caller's graph breaks here
    _pending.append(method)
    return method


def hide_frames() -> None:
    """Stops Dynamo from compiling `untraced` methods and their callees, once torch is imported."""
    frames = sys.modules.get("torch._C._dynamo.eval_frame")
    if frames is not None and hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while _pending:
            frames.set_code_exec_strategy(_pending.pop().__code__, skip)
