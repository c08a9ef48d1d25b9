"""What the stages work on: a module and its weight table. On disk they are .mlir and .irpa."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright.core.weight_table import WeightTable
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.mlir.diagnostics import compile_error
from tilewright_runtime import UsageError
from tilewright_runtime.format.signature import ENTRY as ENTRY
from tilewright_runtime.format.signature import Signature, as_json, require_entry
from tilewright_runtime.system.files import replacing

_BYTECODE_MAGIC = b"ML\xefR"


def new_context() -> ir.Context:
    context = ir.Context()
    # Printing the IR after a pass needs it, and passes in Python could not run in parallel.
    context.enable_multithreading(False)
    return context


class Unit:
    """A module and its weights. Whatever else a stage needs is a module attribute."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.weights = WeightTable()

    @property
    def op(self) -> ir.Operation:
        return self.module.operation

    @property
    def entries(self) -> dict[str, ir.Operation]:
        """The functions that callers see, by name."""
        symbols = ir.SymbolTable(self.op)
        return {x: symbols[x].operation for x in self._signatures() or [ENTRY] if x in symbols}

    def entries_of(self, inner: Iterable[ir.Operation]) -> list[str]:
        """Names each operation's entry point. One in a helper function counts as the first's."""
        names = list(self._signatures()) or [ENTRY]
        functions = (attributes.get(ops.statement_of(op).parent, "sym_name") for op in inner)
        return [each if each in names else names[0] for each in functions]

    def keep_entry(self, name: str) -> None:
        """Drops the other entry points. The state stays whole."""
        signatures = self.signatures
        require_entry(name, list(signatures))
        for other, function in self.entries.items():
            if other != name:
                function.erase()
        self.signatures = {name: signatures[name]}

    @property
    def name(self) -> str:
        """The model's name, which starts the name of each kernel."""
        return attributes.get(self.op, tags.NAME) or ENTRY

    @name.setter
    def name(self, name: str) -> None:
        identifier = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        attributes.put(self.op, tags.NAME, re.sub(r"^(?![A-Za-z])", "model", identifier))

    @property
    def task(self) -> str | None:
        """The name of the program's row in the runtime's table of tasks, if it has one."""
        return attributes.get(self.op, tags.TASK)

    @property
    def stage(self) -> str | None:
        """The last stage that has run."""
        return attributes.get(self.op, tags.STAGE)

    @stage.setter
    def stage(self, stage: str) -> None:
        attributes.put(self.op, tags.STAGE, stage)

    @property
    def signatures(self) -> dict[str, Signature]:
        """The entry points' signatures by name. IR from elsewhere has none until it is imported."""
        return {name: Signature.from_json(each) for name, each in self._signatures().items()}

    @signatures.setter
    def signatures(self, signatures: Mapping[str, Signature]) -> None:
        attributes.put(self.op, tags.SIGNATURES, json.dumps(dict(signatures), default=as_json))

    def _signatures(self) -> dict[str, Any]:
        return json.loads(attributes.get(self.op, tags.SIGNATURES) or "{}")

    def functions(self) -> list[ir.Operation]:
        top = ops.operations(ops.body(self.op))
        return [op for op in top if op.name in ("func.func", "util.func")]

    def text(self, locations: bool = True) -> str:
        return self.op.get_asm(enable_debug_info=locations)

    def write(self, path: Path, share_weights: bool = False) -> None:
        """Writes the IR and, beside it, the weights. Files that share them write them once."""
        if len(self.weights):
            stored = self.weights.stored_at
            if not (share_weights and stored and stored.parent == path.parent):
                stored = path.with_suffix(".irpa")
                self.weights.save(stored)
            attributes.put(self.op, tags.WEIGHTS, stored.name)
        with replacing(path) as draft:
            draft.write_text(self.text(), encoding="utf-8")

    @staticmethod
    def read(path: Path) -> "Unit":
        try:
            contents = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        return Unit.parse(contents, path)

    @staticmethod
    def parse(contents: bytes, path: Path) -> "Unit":
        """Parses MLIR text or bytecode into the current context. `path` is where it came from."""
        unit = Unit(_parse(contents, path))
        if weights := attributes.get(unit.op, tags.WEIGHTS):
            unit.weights.load(path.parent / weights)
        if tags.NAME not in unit.op.attributes:
            unit.name = path.stem
        return unit


def _parse(contents: bytes, path: Path) -> ir.Module:
    try:
        if contents.startswith(_BYTECODE_MAGIC):
            return ir.Module.parse(contents)
        return _parse_text(contents, path)
    except ir.MLIRError as error:
        raise compile_error(f"{path} is not valid MLIR", error) from error


def _parse_text(contents: bytes, path: Path) -> ir.Module:
    encoding = "utf-16" if contents.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = contents.decode(encoding, errors="replace")
    if path.is_file() and text.encode() == contents:
        return ir.Module.parseFile(str(path))  # gives locations that name the file
    return ir.Module.parse(text)
