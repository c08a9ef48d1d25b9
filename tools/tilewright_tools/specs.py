"""SPEC: a tensor type on the command line, as `?x?x3200xf32` or `f32[batch,rows,3200]`."""

import keyword
import re
from dataclasses import dataclass

from tilewright_runtime import UsageError
from tilewright_runtime.dtypes import DTYPES, DType

_ALIASES = {
    "bool": "i1",
    "u8": "ui8",
    "u16": "ui16",
    "u32": "ui32",
    "u64": "ui64",
    "si8": "i8",
    "si16": "i16",
    "si32": "i32",
    "si64": "i64",
}
_NAMED = re.compile(r"(?P<dtype>\w+)\[(?P<sizes>[^\[\]]*)\]")
_NUMBER = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True)
class Spec:
    dtype: DType
    shape: tuple[int | str | None, ...]
    """A size, the name of a dynamic one, or None for `?`."""

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape if isinstance(size, int))
        return sizes if len(sizes) == len(self.shape) else None


def parse_spec(text: str) -> Spec:
    def fail(problem: str) -> UsageError:
        return UsageError(
            f"bad SPEC '{text}': {problem}; write it like ?x128xf32 or f32[batch,128]"
        )

    if named := _NAMED.fullmatch(text.strip()):
        dtype = named["dtype"]
        words = [word.strip() for word in named["sizes"].split(",")] if named["sizes"] else []
    else:
        *words, dtype = text.strip().split("x")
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
    if (dtype := _ALIASES.get(dtype, dtype)) not in DTYPES:
        raise fail(f"'{dtype}' is not one of the element types {', '.join(DTYPES)}")
    return Spec(DTYPES[dtype], tuple(shape))
