"""Runs IREE's tools in a child process, where a crash or LLVM's global flags cannot reach us."""

import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from iree.compiler.tools.binaries import find_tool

from tilewright.mlir import ir, passmanager
from tilewright.mlir.diagnostics import tool_error
from tilewright.options import Options
from tilewright_runtime import CompileError

LARGE_CONSTANT = 64
"""Dumps elide constants with more elements than this."""


def run_tool(
    tool: str, module: ir.Module, flags: Sequence[str], output: Path, options: Options
) -> None:
    with TemporaryDirectory(prefix="tilewright-") as folder:
        source = Path(folder, "module.mlirbc")
        with source.open("wb") as file:
            module.operation.write_bytecode(file)
        printing = _printing_flags(options)
        command = [find_tool(tool), str(source), "-o", str(output), *flags, *printing]
        # LLVM writes its dumps a word at a time, which a file takes far faster than a pipe.
        with Path(folder, "log").open("w+", encoding="utf-8", errors="replace") as log:
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stderr=log).returncode
            if printing:
                log.seek(0)
                shutil.copyfileobj(log, sys.stderr)
            if status:
                log.seek(0)
                raise _failure(tool, status, log.read())


def transform(tool: str, module: ir.Module, flags: Sequence[str], options: Options) -> ir.Module:
    """Runs a tool whose flags make it write MLIR, and parses that."""
    with TemporaryDirectory(prefix="tilewright-") as folder:
        output = Path(folder, "result.mlirbc")
        run_tool(tool, module, flags, output, options)
        return ir.Module.parse(output.read_bytes())


def run_pipeline(
    module: ir.Module, pipeline: str, options: Options, flags: Sequence[str] = ()
) -> ir.Module:
    flags = [*flags, f"--pass-pipeline=builtin.module({pipeline})", "--emit-bytecode"]
    return transform("iree-opt", module, flags, options)


def is_upstream_pass(name: str) -> bool:
    try:
        passmanager.PassManager.parse(f"any({name})")
    except ValueError:
        return False
    return True


def _printing_flags(options: Options) -> list[str]:
    if options.print_after_all:
        # Most of IREE's six hundred passes change nothing, and each would repeat the whole module.
        flags = ["--mlir-print-ir-after-all", "--mlir-print-ir-after-change"]
    else:
        flags = [f"--mlir-print-ir-after={n}" for n in options.print_after if is_upstream_pass(n)]
    if not flags:
        return []
    return [
        *flags,
        "--mlir-disable-threading",
        f"--mlir-elide-elementsattrs-if-larger={LARGE_CONSTANT}",
        f"--mlir-elide-resource-strings-if-larger={LARGE_CONSTANT}",
    ]


def _failure(tool: str, status: int, log: str) -> CompileError:
    if error := tool_error("IREE cannot compile this", log):
        return error
    if status < 0:
        return CompileError(f"{tool} crashed with {signal.Signals(-status).name} on this model")
    last_words = log.strip().splitlines()[-1:]
    return CompileError(": ".join([f"{tool} failed with status {status}", *last_words]))
