"""The `tilewright` command with all its verbs."""

from functools import partial

from tilewright_runtime.command import main as runtime

VERBS = {
    "compile": "compile a model to a .vmfb file",
    **runtime.VERBS,
    "export": "write a program as a C library that needs nothing else",
    "inspect": "list a program's signature, dispatches, layouts and memory",
    "profile": "time each dispatch, and compare it with this machine's roofline",
    "check": "compare a compiled model with eager PyTorch, and find where they part",
    "report": "write a page with a model's profile, memory, IR and assembly",
    "tune": "search for schedules that run a model faster on this machine",
    "objdump": "disassemble a program's kernels",
    "opt": "run single passes on MLIR text",
    "targets": "list the CPUs and GPUs to compile for",
}
_SUMMARY = "Compiles PyTorch models to native kernels, and runs them."
_TOOL = runtime.Tool("tilewright", _SUMMARY, VERBS, "tilewright_tools.verbs")

main, command = partial(runtime.main, tool=_TOOL), partial(runtime.command, _TOOL)
