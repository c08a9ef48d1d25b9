"""The two kinds of step in a stage: our passes and upstream passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import ir, passmanager
from tilewright.mlir.diagnostics import compile_error

LARGE_CONSTANT = 64
"""Dumps elide constants with more elements than this."""


@dataclass(frozen=True)
class PythonPass:
    """A pass of ours. `fold_scales` is `fold-scales` in flags and `FoldScales` in banners."""

    rewrite: Callable[[Unit, Options], None]

    @property
    def name(self) -> str:
        return self.rewrite.__name__.replace("_", "-")

    def run(self, unit: Unit, options: Options) -> None:
        failures: list[BaseException] = []

        def guarded(_module: ir.Operation, handle: Any) -> None:
            # An exception must not unwind through the pass manager's C++ frames.
            try:
                self.rewrite(unit, options)
            except BaseException as error:
                failures.append(error)
                handle.signal_pass_failure()

        manager = passmanager.PassManager("builtin.module")
        manager.add(guarded, name=self.name.title().replace("-", ""), argument=self.name)
        try:
            _run(manager, self.name, unit, options)
        finally:
            if failures:
                raise failures.pop() from None


@dataclass(frozen=True)
class UpstreamPass:
    """A pass of MLIR or IREE that is safe to run in this process."""

    name: str

    def run(self, unit: Unit, options: Options) -> None:
        manager = passmanager.PassManager.parse(f"builtin.module({self.name})")
        _run(manager, self.name, unit, options)


Step = PythonPass | UpstreamPass


def _run(manager: passmanager.PassManager, name: str, unit: Unit, options: Options) -> None:
    if options.print_after_all or name in options.print_after:
        manager.enable_ir_printing(
            large_elements_limit=LARGE_CONSTANT, large_resource_limit=LARGE_CONSTANT
        )
    try:
        manager.run(unit.op)
    except ir.MLIRError as error:
        raise compile_error(f"the pass {name} failed", error) from error
