"""Seeded random modules that write in place, through aliases, to their arguments and their state.

All values are small whole numbers, so every answer is exact.
"""

import random
import re
import textwrap

import torch
import torch.nn.functional as F

# A and B stand for values, S for a part of the state, and N for a small number.
ALIASES = """
A.T | A[N:] | A[..., ::2] | A[N] | A.flatten() | A.view(-1, 2) | A.reshape(2, -1) | A.contiguous()
A.unsqueeze(0).squeeze(0) | A.chunk(2)[1] | A.unbind(-1)[N] | A.diagonal() | A.detach() | A.data
A.float() | A.type_as(B) | +A | F.dropout(A, 0.5, False) | F.dropout(A, 0.0) | A.conj_physical()
F.alpha_dropout(A, 0.5) | torch.atleast_2d(A) | torch.broadcast_tensors(A, B)[0] | S | S
torch.einsum("ij->ji", A) | A.sum_to_size(A.shape) | A.unsafe_chunk(2)[0] | A.narrow(-1, N, 2)
"""
COPIES = """
A + B | A * 1 | A.clone() | A.relu() | A.flip(0) | A.double().float() | A.sum(0) | torch.cat([A])
A.maximum(B) | A[[1, 0]] | torch.zeros_like(A) | torch.tensor([1.0, 2, 3, 4]) | F.pad(A, (0, 0))
"""
# Eager PyTorch leaves a write undefined if it reads what overlaps its target, so B is copied.
WRITES = """
A.add_(B * 1) | A.neg_() | A.relu_() | A.clamp_(-N, 2) | A.copy_(B * 1) | A.fill_(N) | A.zero_()
A += N | A[N] = B * 1 | A[..., N:] -= 1 | A[A > 0] = N | A[[0, 1]] += 1 | A.masked_fill_(B > 0, N)
torch.sub(B * 1, N, out=A) if A.shape == B.shape else 0 | A.index_fill_(0, torch.tensor([N]), 7)
F.relu(A, inplace=True) | A.tril_() | S.add_(B * 1) | S[N] = B * 1 | S = A * 1 | S = A | S = S + A
"""
ALIASES, COPIES, WRITES = (re.split(r" \| |\n", x.strip()) for x in (ALIASES, COPIES, WRITES))
STATE = ["m.buffer", "m.twin", "m.plain", "m.inner.buffer", "m.parts[1]"]
SIDE = 4


def whole(generator):
    return torch.randint(-4, 5, (SIDE, SIDE), generator=generator).float()


def build(source):
    """A new module, always with the same state."""
    scope, generator = {"torch": torch, "F": F}, torch.Generator().manual_seed(0)
    exec(source, scope)
    m = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
    m.inner, m.plain, m.parts = torch.nn.Module(), whole(generator), [None, whole(generator)]
    m.register_buffer("buffer", whole(generator))
    m.register_buffer("twin", m.buffer)
    m.inner.register_buffer("buffer", whole(generator))
    return m


def calls(seed):
    generator = torch.Generator().manual_seed(seed)
    return [(whole(generator), whole(generator)) for _ in range(3)]


def outcomes(model, seed):
    """Each call's results, and its arguments afterwards."""
    return [[each.clone() for each in (*model(*args), *args)] for args in calls(seed)]


def generate(seed):
    """The source of `forward`."""
    rng, names, lines = random.Random(seed), ["v0", "v1"], []

    def source(steps, results):
        body = textwrap.indent("\n".join([*steps, f"return {', '.join(results)},"]), "    ")
        return f"def forward(m, v0, v1):\n{body}"

    for _ in range(rng.randint(8, 30)):
        kind = rng.choice([ALIASES, ALIASES, COPIES, WRITES, WRITES])
        words = {"A": rng.choice(names[-4:]), "B": rng.choice(names), "S": rng.choice(STATE)}
        words["N"] = rng.randint(0, 2)
        line = re.sub(r"\b[ABSN]\b", lambda x, words=words: str(words[x[0]]), rng.choice(kind))
        line = line if kind is WRITES else f"v{len(names)} = {line}"
        if _is_valid(source([*lines, line], STATE), seed):
            lines.append(line)
            names += [] if kind is WRITES else [f"v{len(names)}"]
    return source(lines, [*rng.choices(names, k=3), *(f"{x} + 1" for x in rng.sample(STATE, 2))])


def _is_valid(source, seed):
    try:
        states = [each[: len(STATE)] for each in outcomes(build(source), seed)]
    except (RuntimeError, IndexError, ValueError, UserWarning):
        return False
    return all(each.shape == (SIDE, SIDE) for state in states for each in state)
