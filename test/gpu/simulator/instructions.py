"""The vendors' instructions, for all the threads of a workgroup."""

import re

import ml_dtypes
import numpy as np

from simulator import manuals
from simulator.memory import require

_ELEMENTS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "s8": np.int8, "u8": np.uint8}
_MMA = {
    ("m16n8k16", "f32"): manuals.MMA_K16,
    ("m16n8k8", "f32"): manuals.MMA_K8,
    ("m16n8k32", "s32"): manuals.MMA_BYTES,
    ("m8n8k16", "s32"): manuals.MMA_BYTES_M8,
}
_MFMA = {
    "16x16x16f16": (manuals.MFMA, "f16"),
    "16x16x16bf16.1k": (manuals.MFMA, "bf16"),
    "16x16x16i8": (manuals.MFMA, "s8"),
    "16x16x32.i8": (manuals.MFMA_BYTES, "s8"),
}
_WARP, _WARPGROUP = 32, 128


def run_ptx(group, text, inputs, results):
    """`inputs` has an array for each operand of the inline assembly, and `results` is a count."""
    name, _, rest = text.removesuffix(";").partition(" ")
    tied = inputs[len(inputs) - results :]

    def operand(word):
        numbers = [int(each) - results for each in re.findall(r"\$(\d+)", word)]
        if not numbers:
            return int(word)
        if numbers[0] < 0:
            return None
        return np.stack([inputs[x] for x in numbers], 1) if "{" in word else inputs[numbers[0]]

    operands = [operand(each) for each in re.findall(r"\{.*?\}|[^, ]+", rest)]
    if name == "ex2.approx.ftz.f32":
        return [np.exp2(operands[1])]
    require(group.active.all(), f"only some threads reach {name}")
    shared = group.shared
    match name.split("."):
        case ["mma", "sync", "aligned", shape, "row", "col", total, left, right, _]:
            a, b = operands[1].view(_ELEMENTS[left]), operands[2].view(_ELEMENTS[right])
            return list(_multiply(_MMA[shape, total], a, b, operands[3]).T)
        case ["ldmatrix", "sync", "aligned", "m8n8", "x4", *transposed, "shared", "b16"]:
            return list(_load_matrices(group, operands[1], bool(transposed)).T)
        case ["cp", "async", "cg", "shared", "global"]:
            target, source, size, wanted = operands
            contents = group.memory.read(source, size) * (np.arange(size) < wanted[:, None])
            shared.start_copy(group.threads, target, contents)
            group.count_conflicts("cp.async", group.threads, target, size)
        case ["cp", "async", "commit_group"]:
            shared.commit_copies()
        case ["cp", "async", "wait_group"]:
            shared.await_copies(*operands)
        case ["fence", "proxy", "async", "shared::cta"]:
            shared.publish()
        case ["wgmma", "mma_async", "sync", "aligned", shape, _, *types]:
            columns, depth = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", shape).groups())
            elements = [np.dtype(_ELEMENTS[each]) for each in types]
            require(depth * elements[0].itemsize == 32, f"{name} does not exist")
            return list(_wgmma(group, columns, elements, tied, *operands[1:]).T)
        case ["wgmma", "commit_group", "sync", "aligned"]:
            shared.commit_multiplications()
        case ["wgmma", "wait_group", "sync", "aligned"]:
            shared.await_multiplications(*operands)
        case _:
            require(name == "wgmma.fence.sync.aligned", f"{name} is not simulated")
    return tied


def run_intrinsic(group, name, operands):
    if name == "llvm.amdgcn.exp2":
        return np.exp2(*operands)
    require(group.active.all(), f"only some threads reach {name}")
    match name.split(".")[2:]:
        case ["mfma", _, *shape]:
            (a, b, c, *_), (instruction, element) = operands, _MFMA[".".join(shape)]
            return _multiply(instruction, _viewed(a, element), _viewed(b, element), c)
        case ["wmma", "i32", "16x16x16", "iu8"]:
            is_a_signed, a, is_b_signed, b, c, saturates = operands
            require(not np.any(saturates), "saturation is not simulated")
            elements = ["s8" if np.all(each) else "u8" for each in (is_a_signed, is_b_signed)]
        case ["wmma", "f32", "16x16x16", element]:
            (a, b, c), elements = operands, [element] * 2
    a, b = map(_viewed, (a, b), elements)
    return _multiply(manuals.WMMA_RDNA3 if a.shape[1] == 16 else manuals.WMMA_RDNA4, a, b, c)


def _viewed(registers, element):
    return np.ascontiguousarray(registers).reshape(len(registers), -1).view(_ELEMENTS[element])


def _multiply(instruction, a, b, c):
    lanes, m, n, k, *layouts = instruction
    a, b = _matrices(a, layouts[0], lanes, (m, k)), _matrices(b, layouts[1], lanes, (k, n))
    return c + _fragments(a @ b, layouts[2], lanes, c.shape[1]).astype(c.dtype)


def _matrices(fragments, layout, lanes, shape):
    """One for each subgroup."""
    held = fragments.astype(np.float32).reshape(-1, lanes, fragments.shape[1])
    matrices, place = np.empty((len(held), *shape), "f4"), manuals.places(layout, *held.shape[1:])
    matrices[:, *place] = held
    agrees = np.array_equal(matrices[:, *place], held, equal_nan=True)
    require(agrees, "two lanes that hold the same element differ")
    return matrices


def _fragments(matrices, layout, lanes, elements):
    return matrices[:, *manuals.places(layout, lanes, elements)].reshape(-1, elements)


def _load_matrices(group, addresses, transposed):
    """Lanes 8i to 8i + 7 name the rows of matrix i. Each lane gets two elements of every matrix."""
    group.count_conflicts("ldmatrix", group.threads, addresses, 16)
    rows = group.shared.read(group.threads, addresses, 16).view(np.int16).reshape(-1, 4, 8, 8)
    matrices = (rows.swapaxes(2, 3) if transposed else rows).reshape(-1, 4, _WARP, 2)
    return np.ascontiguousarray(matrices.swapaxes(1, 2)).reshape(-1, 8).view(np.int32)


def _wgmma(group, columns, elements, tied, a, b, adds, a_sign=1, b_sign=1, *transposed):
    """f32 holds the sum of 32 products of bytes exactly."""

    def from_shared(descriptors, rows, side):
        first, element = descriptors[::_WARPGROUP], elements[side]
        require(descriptors == first.repeat(_WARPGROUP), "a warpgroup's descriptors differ")
        layout = rows, bool(transposed and transposed[side]), element.itemsize
        addresses = [manuals.wgmma_addresses(int(x), *layout) for x in first]
        contents = group.shared.read_in_background(np.ravel(addresses), element.itemsize)
        return contents.view(element).astype(np.float32).reshape(len(first), rows, -1)

    if a.ndim == 1:
        lhs = from_shared(a, 64, 0)
    else:
        lhs = _matrices(a.view(elements[0]), manuals.wgmma_rows, _WARPGROUP, (64, 16))
    products = a_sign * b_sign * lhs @ from_shared(b, columns, -1).swapaxes(1, 2)
    sums = _fragments(products, manuals.wgmma_rows, _WARPGROUP, columns // 2)
    return sums.astype(tied[0].dtype) + np.stack(tied, 1) if adds else sums
