"""Host code for a CPU: how many threads a dispatch deserves, its workgroups, and its launch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.common.context import Context
from tilewright.codegen.common.partition import SPACING
from tilewright.codegen.host import formulas
from tilewright.codegen.host.device import Device, Launch, count_workgroups
from tilewright.mlir.procedures import Word, WordLike, call_at, word
from tilewright_runtime.format import sizes
from tilewright_runtime.format.costs import KEYS_READ, KEYS_SEEN
from tilewright_runtime.format.manifest import DispatchInfo

# A thread must get this many cycles of work, about 2 µs. Handing them over and waiting for them
# takes half a microsecond, and their results must then cross to another core's cache.
_CYCLES_PER_THREAD = 6000
# What a core does in a cycle: two multiply-adds in each lane, or moving so many bytes through L2.
_OPERATIONS_PER_LANE, _BYTES_PER_CYCLE = 4, 24
# For a dispatch whose sizes depend on data. It gets all the threads.
_UNKNOWN_CYCLES = 2_000_000


@dataclass
class CpuDevice(Device):
    addresses: Mapping[str, int]
    """The address of each kernel in the kernels' library."""
    dispatches: Sequence[DispatchInfo]
    """The dispatches of all the entry points."""
    lanes: int

    def estimate(self, dispatches: Sequence[DispatchInfo], known: formulas.Known) -> list[Word]:
        """Emits each dispatch's cycles on one core. A mask is taken to hide nothing."""
        known = {**known, **dict.fromkeys((KEYS_SEEN, KEYS_READ), formulas.real(2.0**62))}

        def cycles(formula: str) -> Word:
            if (fixed := sizes.evaluate(formula, {})) is not None:
                return word(int(fixed))
            value = formulas.evaluate(formula, known)
            return word(_UNKNOWN_CYCLES) if value is None else formulas.whole(value)

        texts = list(map(self._formula, dispatches))
        emitted = {text: cycles(text) for text in dict.fromkeys(texts)}
        return [emitted[text] for text in texts]

    def launch(self, context: Context, launch: Launch, *extra: WordLike) -> None:
        cycles = _UNKNOWN_CYCLES if launch.cycles is None else launch.cycles
        super().launch(context, launch, cycles, *extra)

    def _formula(self, dispatch: DispatchInfo) -> str:
        # IREE's own kernels are often scalar, and their searches and comparisons are not counted.
        work, is_ours = dispatch.work, dispatch.generator == "tilewright"
        rate = round(_OPERATIONS_PER_LANE * self.lanes * work.products_per_lane) if is_ours else 1
        return (
            f"({work.operations}) / {rate} + ({work.bytes}) / {_BYTES_PER_CYCLE if is_ours else 1}"
        )

    def _launcher_body(self, launch: Launch) -> Callable[..., None]:
        name = launch.kernel
        is_ours = any(x.name == name and x.generator == "tilewright" for x in self.dispatches)

        def body(context: Context, number: Word, cycles: Word, *workload: Word) -> None:
            workers = (cycles / _CYCLES_PER_THREAD).min(context.threads).max(1)
            counts = count_workgroups(self.exports[name], workers, workload)
            function, stride = context.kernels + self.addresses[name], SPACING if is_ours else 1
            call_at(context.launch, context, function, *counts, stride, workers, number, cycles)

        return body
