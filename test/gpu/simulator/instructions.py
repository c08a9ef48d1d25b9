"""The vendors' instructions, for all the threads of a workgroup."""

import re

import ml_dtypes
import numpy as np

from simulator import manuals
from simulator.memory import require

_ELEMENTS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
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
        case ["mma", "sync", "aligned", shape, "row", "col", "f32", element, _, "f32"]:
            instruction = {"m16n8k16": manuals.MMA_K16, "m16n8k8": manuals.MMA_K8}[shape]
            a, b = (each.view(_ELEMENTS[element]) for each in operands[1:3])
            return list(_multiply(instruction, a, b, operands[3]).T)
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
        case ["wgmma", "mma_async", "sync", "aligned", shape, "f32", element, _]:
            columns = int(re.fullmatch(r"m64n(\d+)k16", shape)[1])
            return list(_wgmma(group, columns, _ELEMENTS[element], tied, *operands[1:]).T)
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
    kind, element = re.fullmatch(r"llvm.amdgcn.(\w+).f32.16x16x16\.?(b?f16)(?:.1k)?", name).groups()
    a, b = (each.view(_ELEMENTS[element]) for each in operands[:2])
    wmma = manuals.WMMA_RDNA3 if a.shape[1] == 16 else manuals.WMMA_RDNA4
    return _multiply(manuals.MFMA if kind == "mfma" else wmma, a, b, operands[2])


def _multiply(instruction, a, b, c):
    lanes, m, n, k, *layouts = instruction
    a, b = _matrices(a, layouts[0], lanes, (m, k)), _matrices(b, layouts[1], lanes, (k, n))
    return c + _fragments(a @ b, layouts[2], lanes, c.shape[1])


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


def _wgmma(group, columns, element, tied, a, b, adds, a_sign, b_sign, *transposed):
    def from_shared(descriptors, rows, is_transposed):
        first = descriptors[::_WARPGROUP]
        require(descriptors == first.repeat(_WARPGROUP), "a warpgroup's descriptors differ")
        addresses = [manuals.wgmma_addresses(int(x), rows, is_transposed) for x in first]
        contents = group.shared.read_in_background(np.ravel(addresses), 2)
        return contents.view(element).astype(np.float32).reshape(-1, rows, 16)

    if a.ndim == 1:
        lhs = from_shared(a, 64, transposed[0])
    else:
        lhs = _matrices(a.view(element), manuals.wgmma_rows, _WARPGROUP, (64, 16))
    products = a_sign * b_sign * lhs @ from_shared(b, columns, transposed[-1]).swapaxes(1, 2)
    sums = _fragments(products, manuals.wgmma_rows, _WARPGROUP, columns // 2)
    return sums + np.stack(tied, 1) if adds else sums
