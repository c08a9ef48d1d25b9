"""Keeps the input of a tool that has crashed or hung, for a bug report."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from tilewright.mlir import ir, ops
from tilewright.mlir.attributes import lists_elements

_WITH_WEIGHTS = "TILEWRIGHT_REPRODUCER_WEIGHTS"
_INPUT = "module.mlirbc"


def write_reproducer(tool: str, module: ir.Module, flags: Sequence[str]) -> str:
    """Writes the module and a script that runs the tool on it, and returns words that say where.

    The folder outlives the process and is meant to be passed on, so it gets the weights only on
    request.
    """
    folder, copy = Path(mkdtemp(prefix="tilewright-reproducer-")), module.operation.clone()
    has_lost_weights = os.environ.get(_WITH_WEIGHTS) != "1" and _replace_weights(copy.operation)
    with (folder / _INPUT).open("wb") as file:
        copy.write_bytecode(file)
    words = [tool, _INPUT, "-o", "output"]
    for flag in flags:
        setting, _, value = flag.rpartition("=")
        if value.endswith(Path(_INPUT).suffix):
            flag = f"{setting}={Path(shutil.copy(value, folder)).name}"
        words.append(flag)
    script = folder / "reproduce.sh"
    script.write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\nexec {shlex.join(words)}\n')
    script.chmod(0o755)
    remark = f", without the weights ({_WITH_WEIGHTS}=1 keeps them)" if has_lost_weights else ""
    return f"the reproducer is {folder / _INPUT}{remark}, run by {script}"


def _replace_weights(module: ir.Operation) -> bool:
    """Fills each embedded weight with a byte of its own, and returns whether there were any.

    IREE neither folds such a pattern nor merges two that differ, so it compiles the same program.
    """
    weights = ops.walk(module, "util.global")
    embedded = [op for op in weights if lists_elements(op.attributes.get("initial_value"))]
    for number, op in enumerate(embedded, 1):
        pattern = f"#util.byte_pattern<{number}> : {op.attributes['type'].value}"
        op.attributes["initial_value"] = ir.Attribute.parse(pattern)
    # In IR that was written elsewhere, weights of integers are still constants inside a function.
    constants = ops.walk(module, "arith.constant", "flow.tensor.constant")
    inline = [op for op in constants if lists_elements(op.attributes["value"])]
    for op in inline:
        one = "1.0" if isinstance(op.result.type.element_type, ir.FloatType) else "1"
        op.attributes["value"] = ir.Attribute.parse(f"dense<{one}> : {op.result.type}")
    return bool(embedded or inline)
