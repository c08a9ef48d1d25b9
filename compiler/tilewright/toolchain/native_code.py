"""Compiles procedures to a shared library, with nothing but the tools in IREE's wheel."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from iree.compiler.tools.binaries import find_tool

from tilewright.core.options import Options
from tilewright.mlir import attributes, ir, ops, procedures
from tilewright.toolchain import iree_tools
from tilewright_runtime import CompileError

BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
"""LLVM's name, for each architecture, of the CPU whose code runs on all the others."""

AT_LOAD = "_init"
"""The name under which an exported procedure stays hidden, and runs as its library is loaded."""

_LOWERING = "hal.executable(hal.executable.variant(builtin.module(iree-convert-to-llvm)))"
_SERIALIZING = "hal.executable(iree-hal-serialize-all-executables)"


def build_library(
    define: Callable[[], None],
    architecture: str,
    cpu: str,
    options: Options,
    linker_flags: Sequence[str] = (),
    dump: Path | None = None,
) -> bytes:
    """Builds a shared library of the procedures that `define` exports. `dump` gets their IR."""
    with TemporaryDirectory(prefix="tilewright-") as name:
        code, script, library = (Path(name, each) for each in ("code.o", "exports", "library.so"))
        module = _empty_module(architecture, cpu, code)
        (inner,) = ops.walk(module.operation, "builtin.module")
        with procedures.defining(ops.body(inner), architecture):
            define()
        if dump:
            dump.write_text(inner.get_asm())
        flags = [
            f"--pass-pipeline=builtin.module({_LOWERING},{_SERIALIZING})",
            "--verify-each=false",
        ]
        iree_tools.run_tool("iree-opt", module, flags, Path(name, "unused.mlir"), options)
        names = map(ops.symbol_name, ops.walk(inner, "llvm.mlir.alias"))
        exports = "".join(f"{each};" for each in names if each != AT_LOAD)
        script.write_text(f"{{ global: {exports} local: *; }};")
        linking = ["-shared", "--gc-sections", f"--version-script={script}", *linker_flags]
        command = [find_tool("iree-lld"), "-flavor", "gnu", *linking, code, "-o", library]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise CompileError(f"the native code does not link: {done.stderr.strip()}")
        return library.read_bytes()


def _empty_module(architecture: str, cpu: str, output: Path) -> ir.Module:
    """Makes an executable for a static library, since IREE then writes a bare object file."""
    settings = attributes.to_attribute(
        {
            "cpu": cpu,
            "cpu_features": "",
            "target_triple": f"{architecture}-unknown-linux-gnu",
            "static_library_output": str(output),
            "link_static": True,
            **dict.fromkeys(("link_embedded", "debug_symbols"), False),
            "ukernels": "none",
        }
    )
    variant = f'hal.executable.variant @code target(<"llvm-cpu", "static", {settings}>)'
    return ir.Module.parse(f"hal.executable @native {{ {variant} {{ builtin.module {{}} }} }}")
