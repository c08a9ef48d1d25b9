"""The decompositions that users register, for operators of their own or in place of ours."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright_runtime import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERED: dict[Any, Callable[..., Any]] = {}
"""The users' decompositions, by operator overload."""


def register_decomposition(operator: Any) -> Callable[[Function], Function]:
    """Returns a decorator for a function that computes an operator from other PyTorch operators.

    The function gets the operator's arguments, with tensors that have no values and whose sizes
    may be symbols. It serves every later compilation in this process.

    Args:
        operator: Such as `torch.ops.mine.op`, one of its overloads, or what
            `torch.library.custom_op` returned.

    Raises:
        UsageError: It is no operator, or it changes one of its arguments.
    """
    import torch  # imported late, since it would add seconds to `import tilewright`

    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        overloads = [getattr(operator, each) for each in operator.overloads()]
    elif isinstance(operator, torch._ops.OpOverload):
        overloads = [operator]
    else:
        raise UsageError(f"expected an operator, such as torch.ops.mine.op, got {operator!r:.80}")
    if not (pure := [each for each in overloads if not each._schema.is_mutable]):
        raise UsageError(f"{operator} changes an argument; declare one that returns the new value")

    def register(function: Function) -> Function:
        if not callable(function):
            raise UsageError(f"the decomposition of {operator} must be a function")
        REGISTERED.update(dict.fromkeys(pure, function))
        return function

    return register
