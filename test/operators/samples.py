"""Runs one of PyTorch's own operators, on its own samples, beside eager PyTorch."""

import contextlib
import random
import re
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

import tilewright as tw
from tilewright.frontend.decompositions import OURS
from tilewright.frontend.export import export

DTYPES = {
    "f32": torch.float32,
    "i64": torch.int64,
    "bool": torch.bool,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f64": torch.float64,
    "u8": torch.uint8,
    "c64": torch.complex64,
}
LEFT_OUT = {
    "random": r"bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal(\..*)?|uniform"
    r"|rand(n|int)?(_like)?|nn\.functional\.(.*dropout(.d|\.with_train)?|rrelu|fractional_max_pool.d)",
    "sparse": r"sparse\..*|to_sparse",
    "uninitialized": r"(new_)?empty(_.*)?",
    "rare special functions": r"special\.(.*polynomial.*|.*_k[01]|airy_ai)",
    "QR, LDL, eigenvalues and singular values": r"geqrf|norm\.nuc|ormqr|pinverse|qr|svd"
    r"|(pca|svd)_lowrank|linalg\.(cond|eig|householder|ldl|lstsq|matrix_rank|pinv|qr|svd).*",
}
# The samples in one program.
BATCH = 16
# Among equal values, these may name any place.
ANY_TIE = ("topk", "kthvalue", "mode")
# From the worst to the best. Export declines, or eager PyTorch rejects, every sample of `declined`.
VERDICTS = ("crashed", "wrong", "refused", "right", "declined")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""


@cache
def operators():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    left_out = re.compile("|".join(LEFT_OUT.values()))
    return {op.full_name: op for op in op_db if not left_out.fullmatch(op.full_name)}


def names_for(dtype):
    return [n for n, op in operators().items() if DTYPES[dtype] in op.supported_dtypes("cpu")]


def examine(name, dtype, count, seed=0, target="host"):
    """The worst outcome among `count` samples, or among all if that is 0."""
    op = operators()[name]
    with warnings.catch_warnings(action="ignore"):
        try:
            samples = list(op.sample_inputs("cpu", DTYPES[dtype], requires_grad=False))
        except Exception:  # some need a GPU
            samples = []
        random.Random(seed).shuffle(samples)
        calls = [Call(op, each) for each in samples[: count or None]]
        calls = [each for each in calls if each.expected is not None]
        batches = [calls[at : at + BATCH] for at in range(0, len(calls), BATCH)]
        return _worst([_examine_batch(each, target) for each in batches])


def is_ours(name):
    """Tells whether the operator's trace has one that Tilewright decomposes by hand.

    One that Tilewright fails to trace counts too, so that the survey examines it.
    """
    op = operators()[name]
    with warnings.catch_warnings(action="ignore"):
        try:
            call = Call(op, next(iter(op.sample_inputs("cpu", torch.float32))))
        except Exception:  # some need a GPU
            return False
        try:
            targets = [node.target for node in export(call, (call.tensors,), {}, None).graph.nodes]
        except tw.CompileError:
            return True
    return any(x in OURS or getattr(x, "overloadpacket", None) in OURS for x in targets)


def _examine_batch(calls, target):
    """Examines the calls as one program, and one by one if that does not compile."""
    outcome = _compare(calls, target)
    if outcome.verdict in ("declined", "refused") and len(calls) > 1:
        # A refusal of the whole program stands, even if each call compiles alone.
        return _worst([*(_compare([call], target) for call in calls), outcome])
    return outcome


def _worst(outcomes):
    return min(outcomes, key=lambda x: VERDICTS.index(x.verdict), default=Outcome("declined"))


class Call:
    """A sample, as a function of its tensors."""

    def __init__(self, op, sample):
        self.op, self.sample = op, sample
        self.leaves, self.nesting = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]
        generator = torch.get_rng_state()
        self.expected = self._eager(torch.clone)
        is_random = not torch.equal(generator, torch.get_rng_state())
        is_attention = op.name.endswith("multi_head_attention_forward")
        # These operators put the generator back as it was.
        if is_random or (sample.args[9] if is_attention else sample.kwargs.get("dropout_p")):
            self.expected = None

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = self.nesting.unflatten(leaves)
        result = self.op.op(*args, **kwargs)
        return tree_flatten(tuple(result) if isinstance(result, torch.Size) else result)[0]

    def _eager(self, prepare):
        try:
            return self([prepare(each) for each in self.tensors])
        except Exception:
            return None

    def check(self, results):
        expected = self.expected
        assert len(results) == len(expected), "another number of results"
        if self.op.name in ANY_TIE:
            results, expected = results[:1], expected[:1]
        for position, (result, eager) in enumerate(zip(results, expected, strict=True)):
            try:
                assert_close(result, eager)
            except AssertionError:
                # In 16 bits, eager PyTorch's own roundings may add up. Ours may add up as far.
                if getattr(eager, "dtype", None) not in (torch.float16, torch.bfloat16):
                    raise
                exact = self._eager(lambda x: x.double() if x.is_floating_point() else x.clone())
                exact = (exact or expected)[position]
                slack = (eager - exact).nan_to_num(0, 0, 0).abs().max().item()
                assert_close(result, exact.to(eager.dtype), 2 * slack)


def assert_close(result, expected, slack=0):
    """To a share of the result's scale: 1e-4 in f32, and two roundings in 16 bits."""
    tolerance = {"rtol": 0, "atol": 0}
    if torch.is_tensor(expected) and expected.is_complex():
        assert result.dtype == expected.dtype, f"{result.dtype}, not {expected.dtype}"
        result, expected = (torch.view_as_real(x.resolve_conj()) for x in (result, expected))
    if isinstance(expected, float):
        tolerance["rtol"] = 1e-6
    elif torch.is_tensor(expected) and expected.is_floating_point() and expected.numel():
        share = {8: 1e-10, 4: 1e-4}.get(expected.itemsize, 2 * torch.finfo(expected.dtype).eps)
        scale = expected.double().nan_to_num(0, 0, 0).abs().max().item()
        tolerance["atol"] = max(share * max(scale, 0.01), slack)
    torch.testing.assert_close(result, expected, equal_nan=True, **tolerance)


def _compare(calls, target):
    def everything(tensors):
        return [call(each) for call, each in zip(calls, tensors, strict=True)]

    def arguments():
        return (tree_map_only(torch.Tensor, torch.clone, [call.tensors for call in calls]),)

    try:
        exported = export(everything, arguments(), {}, None)
    except tw.CompileError as error:
        return Outcome(
            "refused" if torch_exports(everything, arguments()) else "declined", str(error)
        )
    try:
        results = tw.compile(exported, target=target, threads=1)(*arguments())
    except tw.Error as error:
        return Outcome("refused", str(error))
    for call, result in zip(calls, results, strict=True):
        try:
            call.check(result)
        except (AssertionError, TypeError) as error:
            return Outcome("wrong", f"{error}\n{call.sample.summary()}")
    return Outcome("right")


def torch_exports(model, args, dynamic_shapes=None):
    """Tells whether PyTorch exports the model with no part of Tilewright involved."""
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    if module is not model:
        module.forward = model
    with contextlib.suppress(Exception), contextlib.redirect_stderr(None):
        exported = torch.export.export(module, args, dynamic_shapes=dynamic_shapes)
        return bool(exported.run_decompositions({}))
    return False
