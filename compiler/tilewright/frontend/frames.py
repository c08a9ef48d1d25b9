"""Tells the user's lines from those of libraries, in a stack and in a traced node."""

import contextlib
import re
import sysconfig
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch.export import ExportedProgram

_LIBRARIES = f"{torch.__path__[0]}/", f"{Path(__file__).parents[1]}/"
_GENERATED = ("<eval_with_key>", "<frozen", "<string>")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), *_LIBRARIES)
_MODULES = "nn_module_stack"

FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def is_users(file: str) -> bool:
    """As opposed to that of any installed package."""
    return bool(file) and not file.startswith((*_INSTALLED, *_GENERATED))


def is_framework(file: str) -> bool:
    """Tells whether the file is PyTorch's or Tilewright's."""
    return file.startswith(_LIBRARIES)


@cache
def is_models(file: str) -> bool:
    """The user's, or a model library's."""
    return not file.startswith((*_LIBRARIES, *_GENERATED)) and file != contextlib.__file__


def model_frames(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if is_models(frame.filename)]


def frame_of(node: torch.fx.Node) -> tuple[str, int] | None:
    """The file and the line that made the node: the innermost that is not PyTorch's, if any is."""
    frames = [(file, int(line)) for file, line in FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return (own or frames)[-1] if frames else None


def submodule_of(node: torch.fx.Node) -> str:
    """The path of the innermost module that made the node, as `named_modules` spells it."""
    stack = list((node.meta.get(_MODULES) or {}).values())
    return stack[-1][0] if stack and not stack[-1][0].startswith("_empty") else ""


def unwrap_paths(program: ExportedProgram, attribute: str) -> None:
    """Makes the paths start at the model that a wrapper holds in this attribute."""
    for node in program.graph.nodes:
        node.meta[_MODULES] = {
            key: (f"{path}.".removeprefix(f"{attribute}.").removesuffix("."), kind)
            for key, (path, kind) in (node.meta.get(_MODULES) or {}).items()
        }
