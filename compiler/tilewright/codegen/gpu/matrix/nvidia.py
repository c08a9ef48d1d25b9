"""NVIDIA's instructions, as inline PTX. An operand's fragment is a list of 32-bit words."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tilewright.codegen.common import vectors
from tilewright.codegen.gpu.matrix.blocks import CHUNK, CHUNK_BYTES, Block, steps_in_cell, word
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer
from tilewright.targets.matrix_units import SIDE

Registers = Sequence[ir.Value]

_CONSTRAINTS = {"i32": "r", "i64": "l", "f32": "f"}
# The fields of wgmma's matrix descriptor, by their first bits. Addresses count chunks.
_LEADING_OFFSET, _STRIDE_OFFSET, _SWIZZLE = 16, 32, 62
_SWIZZLES = {128: 1, 64: 2, 32: 3}


def mma_k16(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    """Multiplies a tile by m16n8k16, with one instruction for each half of the columns."""
    left, right = _halves(vectors.lanes_of(total))
    low, high = _halves(rhs)
    acc = [*_mma(16, 16, lhs, low, left, element), *_mma(16, 16, lhs, high, right, element)]
    return vector.from_elements(total.type, acc)


def mma_k8(lhs: Registers, rhs: Registers, total: ir.Value, element: ir.Type) -> ir.Value:
    """Multiplies a tile by m16n8k8, in halves of N and K, and for bytes of the rows too."""
    acc: list[ir.Value] = []
    for columns, own in zip(_halves(rhs), _halves(vectors.lanes_of(total)), strict=True):
        for a, b in zip(_halves(lhs), _halves(columns), strict=True):
            if isinstance(element, ir.IntegerType):
                halves = zip(_halves(a), _halves(own), strict=True)
                own = [x for rows, c in halves for x in _mma(8, 8, rows, b, c, element)]
            else:
                own = _mma(16, 8, a, b, own, element)
        acc += own
    return vector.from_elements(total.type, acc)


def _mma(
    rows: int, cells: int, a: Registers, b: Registers, c: Registers, element: ir.Type
) -> Registers:
    total, *operands = _types(element)
    shape = f"m{rows}n8k{cells * steps_in_cell(element)}"
    name = ".".join(["mma.sync.aligned", shape, "row.col", total, *operands, total])
    return _ptx(f"{name} {{0}}, {{1}}, {{2}}, {{3}};", [x.type for x in c], a, b, c)


def _types(element: ir.Type) -> list[str]:
    """Returns the types of the accumulators and the two operands, in PTX's spelling."""
    if isinstance(element, ir.IntegerType):
        return ["s32", "u8" if element.is_unsigned else "s8", "s8"]
    return ["f32", str(element), str(element)]


def load_matrices(address: Index, transposed: bool) -> Registers:
    """Loads four matrices of 8x8. Each lane supplies the address of one of their lines."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return _ptx(f"{name} {{0}}, [{{1}}];", [integer(32)] * 4, word(address))


def copy_async(target: Index, source: ir.Value, is_wanted: emit.Condition) -> None:
    """Starts to copy a chunk from a global address, or else to fill it with zeros."""
    size = word(emit.select(is_wanted, CHUNK_BYTES, 0))
    text = f"cp.async.cg.shared.global [{{1}}], [{{2}}], {CHUNK_BYTES}, {{3}};"
    _ptx(text, [], word(target), source, size)


def commit_copies() -> None:
    _ptx("cp.async.commit_group;", [])


def await_copies(pending: int) -> None:
    """Waits until at most `pending` of this thread's committed groups of copies are unfinished."""
    _ptx(f"cp.async.wait_group {pending};", [])


def publish_to_wgmma() -> None:
    """Makes the threads' writes to shared memory visible to wgmma, which reads by another route."""
    _ptx("fence.proxy.async.shared::cta;", [])


def describe(block: Block, address: Index) -> ir.Value:
    """Builds the descriptor of a wgmma operand that starts at this address of the block."""
    layout = block.layout
    fields = (
        layout.slab_bytes // CHUNK_BYTES << _LEADING_OFFSET
        | CHUNK * layout.line_bytes // CHUNK_BYTES << _STRIDE_OFFSET
        | _SWIZZLES[layout.line_bytes] << _SWIZZLE
    )
    start = arith.extui(integer(64), word(address // CHUNK_BYTES))
    return arith.ori(start, vectors.constant(fields, start))


def wgmma(
    lhs: ir.Value | Registers,
    rhs: ir.Value,
    along_k: Sequence[bool],
    totals: Registers,
    element: ir.Type,
    adds: bool,
) -> Registers:
    """Starts to multiply 64 rows by a row of tiles. The left-hand side may be in registers.

    `along_k` has an entry for each operand that is a descriptor.
    """
    acc = _scalars(totals)
    shape = f"m64n{2 * len(acc)}k{SIDE * steps_in_cell(element)}"
    name, settings = ".".join(["wgmma.mma_async.sync.aligned", shape, *_types(element)]), [adds]
    if not isinstance(element, ir.IntegerType):  # floats can be negated and transposed
        settings += [True, True, *(not each for each in along_k)]
    text = f"{name} {{0}}, {{1}}, {{2}}, {', '.join(str(int(each)) for each in settings)};"
    return _like(totals, _ptx(text, [x.type for x in acc], lhs, rhs, tied=acc if adds else ()))


def begin_wgmma(totals: Registers) -> Registers:
    """Emits the fence that orders earlier writes to the accumulators before a wgmma."""
    return _ordering("wgmma.fence.sync.aligned;", totals)


def commit_wgmma() -> None:
    _ptx("wgmma.commit_group.sync.aligned;", [])


def await_wgmma(pending: int, totals: Registers = ()) -> Registers:
    """Waits until at most `pending` commits are unfinished. Only then may the totals be read."""
    return _ordering(f"wgmma.wait_group.sync.aligned {pending};", totals)


def power_of_two(exponent: ir.Value) -> ir.Value:
    return _ptx("ex2.approx.ftz.f32 $0, {1};", [exponent.type], exponent, is_pure=True)[0]


def _ordering(text: str, totals: Registers) -> Registers:
    """Emits an instruction that claims to change the totals, so LLVM moves no use of them past."""
    acc = _scalars(totals)
    return _like(totals, _ptx(text, [x.type for x in acc], tied=acc))


def _halves(registers: Registers) -> tuple[Registers, Registers]:
    return registers[: len(registers) // 2], registers[len(registers) // 2 :]


def _scalars(totals: Registers) -> Registers:
    return [lane for total in totals for lane in vectors.lanes_of(total)]


def _like(totals: Registers, scalars: Registers) -> Registers:
    remaining = iter(scalars)
    return [
        vector.from_elements(x.type, [next(remaining) for _ in range(x.type.shape[0])])
        for x in totals
    ]


def _ptx(
    template: str,
    results: Sequence[ir.Type],
    *operands: ir.Value | Registers,
    tied: Registers = (),
    is_pure: bool = False,
) -> Registers:
    """Emits inline PTX. In the template `{0}` is the results, and `{1}` on are the operands.

    The `tied` values are what the results' registers hold at the start.
    """
    groups = [[each] if isinstance(each, ir.Value) else each for each in operands]
    ends = accumulate(map(len, [results, *groups]), initial=0)
    names = [", ".join(f"${at}" for at in range(*each)) for each in pairwise(ends)]
    names = [
        name if isinstance(each, ir.Value) else f"{{{name}}}"
        for name, each in zip(names, [results, *operands], strict=True)
    ]
    inputs = [value for group in groups for value in group]
    constraints = [f"={_CONSTRAINTS[str(each)]}" for each in results]
    constraints += [*(_CONSTRAINTS[str(x.type)] for x in inputs), *map(str, range(len(tied)))]
    settings = {
        "asm_string": ir.StringAttr.get(template.format(*names)),
        "constraints": ir.StringAttr.get(",".join(constraints + ["~{memory}"] * (not is_pure))),
        **({} if is_pure else {"has_side_effects": ir.UnitAttr.get()}),
    }
    if len(results) <= 1:
        return ir.Operation.create("llvm.inline_asm", results, [*inputs, *tied], settings).results
    together = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, results))})>")
    made = ir.Operation.create("llvm.inline_asm", [together], [*inputs, *tied], settings).result
    return [
        ir.Operation.create(
            "llvm.extractvalue", [of], [made], {"position": ir.DenseI64ArrayAttr.get([at])}
        ).result
        for at, of in enumerate(results)
    ]
