"""`tilewright.compile`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilewright import pipeline, progress
from tilewright.calibration.calibrator import calibrator_for
from tilewright.core.options import Options, parse_limits, parse_patterns, parse_places
from tilewright.frontend.caching import Caching
from tilewright.frontend.sources import import_any
from tilewright.schedule.tuning_choices import read_choices
from tilewright_runtime import Program
from tilewright_runtime.format.artifact import Artifact


def compile(
    model: Callable[..., Any] | str | os.PathLike[str] | Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "host",
    precision: str = "exact",
    weights: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    *,
    calibration: Iterable[Any] | os.PathLike[str] | None = None,
    exclude: Iterable[str] | str = (),
    place: Mapping[str, str] | Iterable[str] | None = None,
    memory_limit: Mapping[str, int | str] | Iterable[str] | int | str | None = None,
    context: int | None = None,
    streams: int | None = None,
    cache: str | None = None,
    threads: int | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    print_ir_after_all: bool = False,
    print_ir_after: Iterable[str] = (),
    timeout: float | None = None,
) -> Program:
    """Compiles a model for inference and returns it ready to call or save.

    Args:
        model: A function, an `nn.Module`, an `ExportedProgram`, a .pt2 or .mlir file's path, or
            "hf:" and a model's name on Hugging Face or its folder. A dict of
            `Entry`s by name makes a program with several entry points.
        args: Example arguments of a function or module. Only shapes and dtypes of tensors count.
        kwargs: Its example keyword arguments.
        dynamic_shapes: As for `torch.export`, with an entry for each argument.
        target: `host`, a name that `tilewright targets` lists, or several CPUs joined by commas.
        precision: "exact", or the type that matmuls and convolutions multiply: "bf16" or "int8".
        weights: None to keep their values, or "int8", "int4" or "fp8" to quantize them.
        tuning: A log that `tune` wrote. A `TuningWarning` says what of it does not apply.
        calibration: Examples from which to choose the integers of `precision` or `weights`. Each is
            a tuple of arguments or a dict of keyword arguments, or for "hf:" a text or a sound. A
            path names files as `--calibration` does. With several entry points, each is a dict of
            such examples by entry point, which are called in its order.
        exclude: Patterns of the submodules that `precision` and `weights` leave as they are.
        place: Targets for submodules, by patterns of their paths: `{"embed": "host"}`.
        memory_limit: The most that a device may hold: "64MiB", or by scope, `{"state": "1GB"}`.
        context: For "hf:", the most tokens of a sequence: 2048 or the model's limit, if lower.
        streams: For a model that decodes text, the prompts or windows of sound that can share a
            step. A causal model then gets a paged cache and speculative decoding. An
            encoder-decoder has up to 8 by default.
        cache: The type in which such a model keeps its keys and values: "f32", "f16" or "int8".
        threads: The most workers that the returned program uses.
        dump_dir: A folder for each stage's IR, the LLVM IR, the assembly and the ELF file.
        print_ir_after_all: Print the IR to standard error after every pass.
        print_ir_after: Print it after these passes.
        timeout: Seconds after which a run of IREE counts as hung. The default is about 300.

    Raises:
        UsageError: An option or the example arguments are wrong.
        CompileError: The model cannot be compiled.
    """
    options = Options(
        target=target,
        precision=precision,
        weights=weights,
        print_after_all=print_ir_after_all,
        print_after=(print_ir_after,) if isinstance(print_ir_after, str) else tuple(print_ir_after),
        dump_dir=None if dump_dir is None else Path(dump_dir),
        timeout=timeout,
        place=parse_places(place),
        memory_limits=parse_limits(memory_limit),
        tuning=read_choices(tuning),
        calibration=calibrator_for(calibration),
        exclude=parse_patterns(exclude),
    )
    # The program maps its file, and so outlives the folder.
    with (
        pipeline.compilation(options),
        progress.shown(pipeline.STAGE_NAMES, options),
        TemporaryDirectory(prefix="tilewright-") as folder,
    ):
        unit = import_any(model, args, kwargs, dynamic_shapes, Caching(context, streams, cache))
        output = Path(folder, "program.vmfb")
        pipeline.build(unit, output, options)
        return Program(Artifact(output), threads)
