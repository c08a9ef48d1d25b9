"""Makes every request for a gradient through a program fail.

Autograd does not see what a program computes, and would leave its share out of a gradient without a
word. So the results of a call join the graph through a node whose `backward` raises. Forward mode,
`torch.func` and tracers need their answer during the call, which is therefore refused.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn

from tilewright_runtime.errors import UsageError
from tilewright_runtime.gpus.tensor import DeviceTensor

_NO_GRADIENTS = (
    "Tilewright is for inference, and computes no gradients; run the model in eager PyTorch for "
    "this, or detach() the arguments if the gradient should leave this call out"
)


def sources(arguments: Sequence[Any]) -> list[Any]:
    """Returns the tensors from which autograd would record a call with these arguments.

    Raises UsageError if the call is being traced or transformed, or has a dual tensor.
    """
    if (torch := sys.modules.get("torch")) is None:
        return []
    found, has_torch, tensor = [], not arguments, torch.Tensor
    for each in arguments:
        # Unlike `isinstance` with a class that has a metaclass, this is quick for a numpy array.
        if tensor in type(each).__mro__:
            has_torch = True
            if each.requires_grad:
                found.append(each)
        elif type(each) is _TrackedDeviceTensor:
            found.append(each.anchor)
    if has_torch:
        refuse_transforms(torch, arguments)
    return found if found and torch.is_grad_enabled() else []


def refuse_transforms(torch: Any, arguments: Sequence[Any]) -> None:
    """Raises UsageError if PyTorch needs to see the operators of this call as they run."""
    core, forward_ad = torch._C, torch.autograd.forward_ad
    if core._is_tracing() or (core._len_torch_dispatch_stack() and _is_making_fx(core)):
        raise UsageError(
            "a compiled program cannot be traced, since the trace would keep this call's results "
            "as constants; trace the eager model, or store the program with save()"
        )
    if core._are_functorch_transforms_active() and any(
        map(core._functorch.is_functorch_wrapped_tensor, filter(torch.is_tensor, arguments))
    ):
        raise UsageError(
            "Tilewright is for inference, and torch.func cannot transform a compiled program; "
            "apply vmap, grad and the others to the eager model"
        )
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in filter(torch.is_tensor, arguments)
    ):
        raise UsageError(f"an argument is a dual tensor, but {_NO_GRADIENTS}")


def block(sources: Sequence[Any], results: Iterable[Any], changed: Sequence[Any] = ()) -> None:
    """Makes a call's results and changed arguments depend on the sources, through a failing node.

    The results must be new tensors. Gradients must be enabled.
    """
    torch = sys.modules["torch"]
    targets = {id(each): each for each in results if _can_have_gradient(each)}
    written = [(each, each.detach()) for each in changed if _records_writes(each)]
    kept = [x for x in (*targets.values(), *changed) if isinstance(x, DeviceTensor)]
    outputs = [*filter(torch.is_tensor, targets.values()), *(alias for _, alias in written)]
    if kept:
        outputs.append(torch.empty(0))
    if outputs:
        _failing_function().apply(outputs, *sources)
    for argument, alias in written:
        argument.copy_(alias)  # moves no data, and rewrites the history of a view's base too
    for each in kept:
        each.__class__, vars(each)["anchor"] = _TrackedDeviceTensor, outputs[-1]


class StateHistory:
    """The tensors whose values earlier calls may have put into a program's state.

    They are held weakly, with the leaves that they come from. Holding their graphs, as eager
    PyTorch does, would leak the activations of every call in a loop that asks for no gradient.
    """

    def __init__(self) -> None:
        self._tensors = weakref.WeakValueDictionary[int, Any]()
        self._mark = object()
        """The key in the metadata of each autograd node whose leaves have been found."""

    def add(self, sources: Sequence[Any]) -> list[Any]:
        """Adds the sources of a call, and returns all the tensors that are still alive."""
        self._tensors.update({id(x): x for x in (*sources, *self._leaves(sources))})
        return list(self._tensors.values())

    def _leaves(self, sources: Sequence[Any]) -> Iterator[Any]:
        pending = [each.grad_fn for each in sources]
        while pending:
            if (node := pending.pop()) is not None and self._mark not in node.metadata:
                node.metadata[self._mark] = True
                pending += [earlier for earlier, _ in node.next_functions]
                if node.name() == "torch::autograd::AccumulateGrad":
                    yield node.variable


class _TrackedDeviceTensor(DeviceTensor):
    """A tensor on a GPU that was computed from one that requires a gradient."""

    anchor: Any
    """An empty torch tensor that stands for this one in autograd's graph."""

    def torch(self) -> Any:
        copy = super().torch()
        if sys.modules["torch"].is_grad_enabled():
            block([self.anchor], [copy])
        return copy


def _is_making_fx(core: Any) -> bool:
    return core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY) is not None


def _can_have_gradient(value: Any) -> bool:
    is_tensor = sys.modules["torch"].is_tensor(value)
    return value.is_floating_point() or value.is_complex() if is_tensor else True


def _records_writes(value: Any) -> bool:
    """Tells whether autograd would record a write to this argument.

    A leaf that requires a gradient is left out, since eager PyTorch writes to one only under
    `no_grad`.
    """
    if not (sys.modules["torch"].is_tensor(value) and _can_have_gradient(value)):
        return False
    base = value if value._base is None else value._base
    return not (value.is_inference() or any(x.is_leaf and x.requires_grad for x in (value, base)))


@cache
def _failing_function() -> Any:
    """Defines the autograd function on first use, since the runtime does not import torch."""

    function: Any = sys.modules["torch"].autograd.Function

    class CompiledProgram(function):
        @staticmethod
        def forward(_context: Any, outputs: list[Any], *_sources: Any) -> tuple[Any, ...]:
            """Returns the outputs.

            Autograd does not look into the list, so these very tensors get a history.
            """
            return tuple(outputs)

        @staticmethod
        def backward(_context: Any, *_gradients: Any) -> NoReturn:
            raise UsageError(_NO_GRADIENTS)

    return CompiledProgram
