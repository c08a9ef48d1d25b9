"""Runs IREE's tools in a child process, where a crash or LLVM's global flags cannot reach us."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from iree.compiler.tools.binaries import find_tool

from tilewright.core.options import Options
from tilewright.core.passes import LARGE_CONSTANT
from tilewright.core.spill import FileRange
from tilewright.mlir import ir, passmanager
from tilewright.mlir.diagnostics import compile_error, tool_error
from tilewright.toolchain.reproducers import write_reproducer
from tilewright_runtime import CompileError

# A run that takes longer than this, plus the time to copy its weights slowly, counts as hung.
_SECONDS, _BYTES_PER_SECOND = 300, 10e6
_ELIDING = (
    f"--mlir-elide-elementsattrs-if-larger={LARGE_CONSTANT}",
    f"--mlir-elide-resource-strings-if-larger={LARGE_CONSTANT}",
)
# MLIR allocates many small objects, and compiles a fifth faster if glibc caches more of them.
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.top_pad=67108864:glibc.malloc.tcache_count=1000"}
# With less bytecode than this, MLIR's threads cost as much time as they save.
_THREADED_BYTES = 200_000
_DRIVER = Path(__file__).parents[1] / "stages/link/driver.py"


@dataclass(frozen=True)
class Linking:
    """The job of our driver, which takes the place of `iree-compile` in the last run."""

    places: Mapping[str, FileRange] = field(default_factory=dict)
    """The weights that lie in files, and not in the module."""
    checksums: str | None = None
    """The file in which to note the CRC-32 of each CPU's library, if there are several CPUs."""


def run_tool(
    tool: str,
    module: ir.Module,
    flags: Sequence[str],
    output: Path,
    options: Options,
    linking: Linking | None = None,
) -> None:
    places, environment = linking.places if linking else {}, dict(os.environ)
    with TemporaryDirectory(prefix="tilewright-") as folder:
        source, program = Path(folder, "module.mlirbc"), [find_tool(tool)]
        with source.open("wb") as file:
            module.operation.write_bytecode(file)
        if linking:
            (job := Path(folder, "job.json")).write_text(json.dumps(asdict(linking)))
            program, environment = python_child(str(_DRIVER), str(job))
        printing = _printing_flags(options)
        size = source.stat().st_size + sum(size for _, _, size in places.values())
        serial = ["--mlir-disable-threading"] if printing or size < _THREADED_BYTES else []
        command = [*program, str(source), "-o", str(output), *flags, *printing, *serial]
        seconds = options.timeout or _SECONDS + size / _BYTES_PER_SECOND
        files = {descriptor for descriptor, _, _ in places.values()}
        # LLVM writes its dumps a word at a time, which a file takes far faster than a pipe.
        with Path(folder, "log").open("w+", encoding="utf-8", errors="replace") as log:
            try:
                child = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,  # its end wakes us, where a timeout alone would poll
                    stderr=log,
                    timeout=seconds,
                    pass_fds=files,
                    env=_ALLOCATOR | environment,
                )
            except subprocess.TimeoutExpired:
                fault = f"did not finish in {seconds:.3g} s (the timeout option sets this limit)"
                raise _fault(tool, fault, module, flags) from None
            if printing:
                log.seek(0)
                shutil.copyfileobj(log, sys.stderr)
            if child.returncode:
                log.seek(0)
                raise _failure(tool, child.returncode, log.read(), module, flags)


def python_child(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment that run a module with this process's packages."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return [sys.executable, "-P", *arguments], environment


def run_and_capture(
    module: ir.Module,
    flags: Sequence[str],
    output: Path,
    options: Options,
    linking: Linking,
    passes: Sequence[str],
) -> list[list[ir.Module]]:
    """Runs `iree-compile`, and returns the IR as each pass left it, without the weights.

    A pass that runs on each executable leaves a module for each.
    """
    if _printing_flags(options):  # one run cannot print to two places
        run_tool("iree-compile", module, flags, output, options, linking)
    with TemporaryDirectory(prefix="tilewright-") as folder:
        capture = [
            f"--mlir-print-ir-after={','.join(passes)}",
            f"--mlir-print-ir-tree-dir={folder}",
        ]
        capture.append("--mlir-print-debuginfo")
        quiet = replace(options, print_after_all=False, print_after=())
        run_tool("iree-compile", module, [*flags, *capture, *_ELIDING], output, quiet, linking)
        printed = (sorted(Path(folder).rglob(f"*{name}.mlir")) for name in passes)
        return [[ir.Module.parse(each.read_bytes()) for each in files] for files in printed]


def transform(tool: str, module: ir.Module, flags: Sequence[str], options: Options) -> ir.Module:
    """Runs a tool whose flags make it write MLIR, and parses that."""
    with TemporaryDirectory(prefix="tilewright-") as folder:
        output = Path(folder, "result.mlirbc")
        run_tool(tool, module, flags, output, options)
        try:
            return ir.Module.parse(output.read_bytes())
        except ir.MLIRError as error:
            raise compile_error("IREE cannot compile this", error) from error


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
    return [*flags, *_ELIDING] if flags else []


def _failure(
    tool: str, status: int, log: str, module: ir.Module, flags: Sequence[str]
) -> CompileError:
    if status < 0:
        return _fault(tool, f"crashed with {signal.Signals(-status).name}", module, flags)
    if error := tool_error("IREE cannot compile this", log):
        return error
    last_words = log.strip().splitlines()[-1:]
    return _fault(tool, ": ".join([f"failed with status {status}", *last_words]), module, flags)


def _fault(tool: str, what: str, module: ir.Module, flags: Sequence[str]) -> CompileError:
    return CompileError(f"{tool} {what}; {write_reproducer(tool, module, flags)}")
