"""The stages, in order. Stopping and resuming between them, dumps and `opt` use this one list."""

import difflib
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright import progress, schemes
from tilewright.core.options import Options
from tilewright.core.passes import PythonPass, Step, UpstreamPass
from tilewright.core.unit import Unit, new_context
from tilewright.mlir import ir, memo
from tilewright.stages.devices.assign_devices import assign_devices, resolve_all, targets_in
from tilewright.stages.devices.merge_checks import merge_checks
from tilewright.stages.devices.restore_transfers import restore_transfers
from tilewright.stages.dispatch.apply_tuning import apply_tuning
from tilewright.stages.dispatch.chain_fusions import chain_fusions
from tilewright.stages.dispatch.form_dispatches import form_dispatches
from tilewright.stages.dispatch.round_activations import round_activations
from tilewright.stages.dispatch.schedule_fusions import schedule_fusions
from tilewright.stages.kernels.generate_kernels import generate_kernels
from tilewright.stages.linalg.lower_primitives import lower_primitives
from tilewright.stages.linalg.widen_bool_arguments import widen_bool_arguments
from tilewright.stages.link.allow_empty_tensors import allow_empty_tensors
from tilewright.stages.link.avoid_wrong_vectors import avoid_wrong_vectors
from tilewright.stages.link.finish_readers import finish_readers
from tilewright.stages.link.fit_buffers import fit_buffers
from tilewright.stages.link.hoist_checks import hoist_checks
from tilewright.stages.link.link import link
from tilewright.stages.link.lower_transfers import lower_transfers
from tilewright.stages.link.protect_arguments import protect_arguments
from tilewright.stages.link.separate_updates import separate_updates
from tilewright.stages.link.spare_loop_copies import spare_loop_copies
from tilewright.stages.quantize.assign_schemes import assign_schemes
from tilewright.stages.quantize.write_schemes import write_schemes
from tilewright.stages.simplify.allow_reciprocals import allow_reciprocals
from tilewright.stages.simplify.expand_sorts import expand_sorts
from tilewright.stages.simplify.expand_transforms import expand_transforms
from tilewright.stages.simplify.fold_decoding import fold_decoding
from tilewright.stages.simplify.fold_producers import fold_producers
from tilewright.stages.simplify.fold_result_transposes import fold_result_transposes
from tilewright.stages.simplify.fold_scales import fold_scales
from tilewright.stages.simplify.guard_writes import guard_writes
from tilewright.stages.simplify.hoist_slices import hoist_slices
from tilewright.stages.simplify.merge_siblings import merge_siblings
from tilewright.stages.simplify.narrow_weights import narrow_weights
from tilewright.stages.simplify.normalize_contractions import normalize_contractions
from tilewright.stages.simplify.propagate_layouts import propagate_layouts
from tilewright.stages.simplify.sink_reshapes import sink_reshapes
from tilewright.stages.simplify.sink_widening import sink_widening
from tilewright.stages.simplify.unfold_windows import unfold_windows
from tilewright.stages.tiling.guard_caches import guard_caches
from tilewright.stages.tiling.keep_thin_contractions import keep_thin_contractions
from tilewright.stages.tiling.narrow_images import narrow_images
from tilewright.stages.tiling.pack_weights import pack_weights
from tilewright.stages.tiling.share_weights import share_weights
from tilewright.stages.tiling.split_attention import split_attention
from tilewright.stages.tiling.split_k import split_k
from tilewright.stages.tiling.split_reductions import split_reductions
from tilewright.stages.tiling.tile_attention import tile_attention
from tilewright.stages.tiling.tile_contractions import tile_contractions
from tilewright.stages.tiling.transform_convolutions import transform_convolutions
from tilewright.targets import Targets
from tilewright.toolchain.iree_tools import is_upstream_pass
from tilewright_runtime import Error, UsageError


@dataclass(frozen=True)
class Stage:
    number: str
    """The prefix of its dump's name. Scripts know those names, so a new stage gets a letter."""
    name: str
    steps: Sequence[Step] = ()


# At Python's default, looking for cycles among PyTorch's objects takes an eighth of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_CANONICALIZE = UpstreamPass("canonicalize")
_CSE = UpstreamPass("cse")
# A `tensor.dim` of an intermediate result would keep it alive after it is folded or fused.
_RESOLVE_SIZES = UpstreamPass("resolve-shaped-type-result-dims")

STAGES = (
    # The frontend has made the module by now; this only tidies it.
    Stage("1", "import", [_CSE]),
    Stage(
        "2",
        "linalg",
        [
            PythonPass(lower_primitives),
            PythonPass(widen_bool_arguments),
            UpstreamPass("convert-elementwise-to-linalg"),
            _CANONICALIZE,
        ],
    ),
    Stage("3", "devices", [PythonPass(merge_checks), PythonPass(assign_devices)]),
    Stage(
        "4",
        "simplify",
        [
            PythonPass(expand_sorts),
            PythonPass(expand_transforms),
            PythonPass(unfold_windows),
            PythonPass(normalize_contractions),
            # Only a generic op passes the static sizes of one operand on to the others.
            _RESOLVE_SIZES,
            _CANONICALIZE,
            _CSE,
            # Before layouts move: the state must stay in the order in which it is stored.
            PythonPass(guard_writes),
            PythonPass(propagate_layouts),
            PythonPass(narrow_weights),
            PythonPass(fold_decoding),
            PythonPass(sink_widening),
            PythonPass(fold_producers),
            PythonPass(fold_result_transposes),
            PythonPass(sink_reshapes),
            PythonPass(hoist_slices),
            # With each bias a single addition, siblings can be merged along with theirs.
            PythonPass(fold_scales),
            PythonPass(merge_siblings),
            PythonPass(allow_reciprocals),
            _RESOLVE_SIZES,
            _CANONICALIZE,
            _CSE,
        ],
    ),
    Stage("4b", "quantize", [PythonPass(assign_schemes), PythonPass(write_schemes)]),
    # From here until the kernels exist, canonicalizing would rewrite the packs that they read.
    Stage(
        "5",
        "tiling",
        [
            PythonPass(split_attention),
            PythonPass(tile_attention),
            PythonPass(guard_caches),
            # The guards of caches are reductions too.
            PythonPass(split_reductions),
            PythonPass(transform_convolutions),
            PythonPass(narrow_images),
            PythonPass(keep_thin_contractions),
            PythonPass(split_k),
            PythonPass(tile_contractions),
            PythonPass(pack_weights),
            PythonPass(share_weights),
        ],
    ),
    Stage(
        "6",
        "dispatch",
        [
            PythonPass(form_dispatches),
            PythonPass(restore_transfers),
            PythonPass(chain_fusions),
            PythonPass(schedule_fusions),
            PythonPass(apply_tuning),
            PythonPass(round_activations),
        ],
    ),
    Stage("7", "kernels", [PythonPass(generate_kernels), _CSE, _CANONICALIZE]),
    # These run on what IREE has made of the module, between its two runs.
    Stage(
        "8",
        "link",
        [
            PythonPass(protect_arguments),
            PythonPass(separate_updates),
            PythonPass(finish_readers),
            PythonPass(spare_loop_copies),
            PythonPass(avoid_wrong_vectors),
            PythonPass(fit_buffers),
            # Only now has IREE reduced the sizes to those of the arguments.
            PythonPass(hoist_checks),
            PythonPass(allow_empty_tensors),
            PythonPass(lower_transfers),
            # Where the host's loops stay structured, IREE loses the offsets of their buffers.
            UpstreamPass("util.func(convert-scf-to-cf)"),
        ],
    ),
)
STAGE_NAMES = tuple(stage.name for stage in STAGES)
_STEPS = {step.name: step for stage in STAGES for step in stage.steps}
OWN_PASSES = tuple(name for name, step in _STEPS.items() if isinstance(step, PythonPass))


@contextmanager
def compilation(options: Options) -> Iterator[None]:
    """Checks the options, then holds the MLIR context in which a unit is made and compiled."""
    if options.target is not None or options.place:
        resolve_all(options)
    if options.dump_dir is not None:
        try:
            options.dump_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot create {options.dump_dir}: {error.strerror}") from error
    with new_context(), ir.Location.unknown():
        for name in options.print_after:
            find_step(name)
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)
            memo.forget()


def find_step(name: str) -> Step:
    """Looks up one of our passes, or any pass or pipeline that IREE registers."""
    if name in _STEPS:
        return _STEPS[name]
    if is_upstream_pass(name):
        return UpstreamPass(name)
    ours = ", ".join(difflib.get_close_matches(name, OWN_PASSES, n=5, cutoff=0))
    raise UsageError(
        f"unknown pass '{name}'; the closest of ours are {ours}. "
        "`tilewright opt --help` lists ours, and `iree-opt --help` the rest"
    )


def run_stages(
    unit: Unit,
    options: Options,
    last: str = STAGE_NAMES[-2],
    watch: Callable[[str, str], None] | None = None,
) -> None:
    """Runs the stages that the unit has not been through, up to and including `last`.

    `watch` is called after each pass, with the names of its stage and of itself.
    """
    first = 0 if unit.stage is None else STAGE_NAMES.index(unit.stage) + 1
    if first > STAGE_NAMES.index(last) + 1:
        raise UsageError(f"the IR is already past the stage {last}: it stopped after {unit.stage}")
    _check_target(unit, options)
    _check_tuning(unit, options)
    _check_schemes(unit, options)
    for number in range(first, STAGE_NAMES.index(last) + 1):
        progress.enter(STAGE_NAMES[number])
        for step in STAGES[number].steps:
            step.run(unit, options)
            if watch is not None:
                watch(STAGE_NAMES[number], step.name)
        unit.stage = STAGE_NAMES[number]
        if options.dump_dir is not None:
            unit.write(
                options.dump_dir / f"{STAGES[number].number}-{unit.stage}.mlir", share_weights=True
            )


def build(unit: Unit, output: Path, options: Options) -> None:
    """Runs all the remaining stages and writes the program."""
    run_stages(unit, options)
    progress.enter(STAGE_NAMES[-1])
    link(unit, STAGES[-1].steps, output, options)


def _check_schemes(unit: Unit, options: Options) -> None:
    if unit.stage in STAGE_NAMES[STAGE_NAMES.index("quantize") :] and options.calibration:
        raise UsageError(
            "the IR is past the stage quantize, which calibrates; resume from before it"
        )
    missing = [each.name for each in options.schemes if each not in schemes.recorded(unit.op)]
    if unit.stage == "quantize" and missing:
        raise UsageError(
            f"the IR was quantized without {missing[0]}; resume from before that stage"
        )


def _check_tuning(unit: Unit, options: Options) -> None:
    if options.tuning and unit.stage in STAGE_NAMES[STAGE_NAMES.index("dispatch") :]:
        raise UsageError(
            f"the IR has its schedules already, since it stopped after {unit.stage}; "
            "to apply a tuning log, resume from before the stage tiling"
        )
    if options.tuning and unit.stage == "tiling":
        reason = "the stage tiling has made it; resume from before that"
        options.tuning.warn_of_algorithms(Targets.of(unit.op).names, reason)


def _check_target(unit: Unit, options: Options) -> None:
    if (options.target or options.place) and Targets.are_recorded(unit.op):
        recorded, wanted = Targets.of(unit.op), targets_in(resolve_all(options))
        if not wanted.names <= recorded.names:
            raise UsageError(
                f"the IR is already committed to {recorded}; "
                f"to build for {wanted}, resume from before the stage devices"
            )
