"""The ways of asking PyTorch for a derivative of `f` at `x`."""

import torch
from torch.autograd import forward_ad, functional


def _beside_another_term(f, x):
    """Without a guard this would succeed, and leave out the share of `f`."""
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sum() + x.square().sum(), x)


def _of_an_earlier_parameter(f, x):
    scale = torch.nn.Parameter(torch.ones(()))
    return (f(x * scale).sum() + scale).backward(inputs=[scale])


def _forward_mode(f, x):
    with forward_ad.dual_level(), torch.no_grad():
        return f(forward_ad.make_dual(x, x))


GRADIENT_REQUESTS = {
    "backward": lambda f, x: f(x.clone().requires_grad_()).sum().backward(),
    "grad": _beside_another_term,
    "parameter": _of_an_earlier_parameter,
    "jacobian": functional.jacobian,
    "hessian": lambda f, x: functional.hessian(lambda x: f(x).sum(), x),
    "dual": _forward_mode,
}
TRANSFORMS = {
    "func.grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "func.jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
}
