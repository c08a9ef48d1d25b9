"""Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

It maps a key and a counter to random bits, so any thread can compute any element of a stream.
"""

from tilewright.mlir.scalars import Scalar, integer

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_INJECTIONS = 5


def threefry(key: Scalar, counter: Scalar) -> Scalar:
    """Returns 64 random bits for a 64-bit key and counter. Low halves are the paper's word 0."""
    keys, (a, b) = _halves(key), _halves(counter)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = a + keys[0], b + keys[1]
    for number in range(1, _INJECTIONS + 1):
        for bits in _ROTATIONS[(number - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[number % 3], b + keys[(number + 1) % 3] + number
    return a.to(key.type) | b.to(key.type) << 32


def _halves(x: Scalar) -> list[Scalar]:
    return [each.to(integer(32), is_unsigned=True) for each in (x, x >> 32)]
