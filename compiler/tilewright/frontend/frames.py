"""Tells the user's lines from those of libraries, in a stack and in a traced node."""

import contextlib
import re
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch.export import ExportedProgram

_LIBRARIES = f"{torch.__path__[0]}/", f"{Path(__file__).parents[1]}/"
_GENERATED = ("<eval_with_key>", "<frozen", "<string>")
_NOT_USERS = (sysconfig.get_path("stdlib"), *_LIBRARIES, *_GENERATED)
# Packages may come from several folders: the environment's, the system's and the account's.
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MODULES = "nn_module_stack"

FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def is_users(file: str) -> bool:
    """Tells whether the file is the user's own, and not part of an installed package."""
    return bool(file) and not file.startswith(_NOT_USERS) and not _INSTALLED.search(file)


def is_framework(file: str) -> bool:
    """Tells whether the file is PyTorch's or Tilewright's."""
    return file.startswith(_LIBRARIES)


@cache
def is_models(file: str) -> bool:
    """Tells whether the file is model code: the user's or a library's, not PyTorch's or ours."""
    return not file.startswith((*_LIBRARIES, *_GENERATED)) and file != contextlib.__file__


def frame_of(node: torch.fx.Node) -> tuple[str, int] | None:
    """Returns the file and line that made the node, preferring the innermost outside PyTorch."""
    frames = [(file, int(line)) for file, line in FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return (own or frames)[-1] if frames else None


def located_at(node: torch.fx.Node, message: str) -> str:
    """Prefixes the message with the `file:line` that made the node, if that is known."""
    return f"{frame[0]}:{frame[1]}: {message}" if (frame := frame_of(node)) else message


def submodule_of(node: torch.fx.Node) -> str:
    """Returns the path of the innermost module that made the node, as in `named_modules`."""
    stack = list((node.meta.get(_MODULES) or {}).values())
    return stack[-1][0] if stack and not stack[-1][0].startswith("_empty") else ""


def unwrap_paths(program: ExportedProgram, attribute: str) -> None:
    """Strips a wrapper's `attribute` from the nodes' module paths, so they start at the model."""
    for node in program.graph.nodes:
        node.meta[_MODULES] = {
            key: (f"{path}.".removeprefix(f"{attribute}.").removesuffix("."), kind)
            for key, (path, kind) in (node.meta.get(_MODULES) or {}).items()
        }
