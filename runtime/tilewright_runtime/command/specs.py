"""SPEC: a tensor type on the command line, as `?x?x3200xf32` or `f32[batch,rows,3200]`."""

import keyword
import math
import re
from dataclasses import dataclass

from tilewright_runtime import UsageError
from tilewright_runtime.backends.limits import MAX_ELEMENTS
from tilewright_runtime.dtypes import DTYPES, DType
from tilewright_runtime.examples import EXAMPLE_SIZE
from tilewright_runtime.format.signature import TensorSpec, describe_tensor

# In lower case: ours, numpy's and PyTorch's names, and some others.
_TYPES = {
    **{name.lower(): each for each in DTYPES.values() for name in (each.name, each.numpy.name)},
    **{f"u{bits}": DTYPES[f"ui{bits}"] for bits in (8, 16, 32, 64)},
    **{f"si{bits}": DTYPES[f"i{bits}"] for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": DTYPES[f"f{bits}"] for bits in (16, 32, 64)},
}
_NAMED = re.compile(r"(?P<dtype>[\w.]+)\s*\[(?P<sizes>[^\[\]]*)\]")
_NUMBER = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class Spec:
    dtype: DType
    shape: tuple[int | str | None, ...]
    """Each dimension's size, the name of a dynamic size, or None for `?`."""

    @property
    def example_shape(self) -> list[int]:
        """The shape with a number for each dynamic size.

        One that is too large raises UsageError.
        """
        shape = [size if isinstance(size, int) else EXAMPLE_SIZE for size in self.shape]
        if (count := math.prod(filter(None, shape))) > MAX_ELEMENTS:
            raise UsageError(
                f"an example of {describe_tensor(self.dtype, shape)} has {count:,} elements, "
                f"and the limit is {MAX_ELEMENTS:,}"
            )
        return shape


def admits(wanted: Spec | TensorSpec, given: Spec) -> bool:
    """Tells whether a type has the wanted dtype and rank, and each of the wanted fixed sizes."""
    pairs = zip(wanted.shape, given.shape, strict=False)
    is_alike = (wanted.dtype, len(wanted.shape)) == (given.dtype, len(given.shape))
    return is_alike and all(own == size for own, size in pairs if isinstance(own, int))


def parse_spec(text: str) -> Spec:
    def fail(problem: str) -> UsageError:
        return UsageError(
            f"bad SPEC '{text}': {problem}; write it like ?x128xf32 or f32[batch,128]"
        )

    if named := _NAMED.fullmatch(text.strip()):
        dtype = named["dtype"]
        words = (
            [word.strip() for word in named["sizes"].split(",")] if named["sizes"].strip() else []
        )
    else:
        *words, dtype = (word.strip() for word in re.split("[xX\N{MULTIPLICATION SIGN}]", text))
    shape: list[int | str | None] = []
    for word in words:
        if _NUMBER.fullmatch(word):
            shape.append(int(word))
        elif word == "?":
            shape.append(None)
        elif named and word.isascii() and word.isidentifier() and not keyword.iskeyword(word):
            shape.append(word)
        else:
            raise fail(f"'{word}' is not a size")
    if (element := _TYPES.get(dtype.lower().removeprefix("torch."))) is None:
        raise fail(f"'{dtype}' is not one of the element types {', '.join(DTYPES)}")
    return Spec(element, tuple(shape))
