"""The types and values of inputs, for the verbs that both compile and run a SOURCE."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.frontend.sources import is_forward_pass
from tilewright_runtime import UsageError
from tilewright_runtime.command.arrays import (
    in_order,
    is_archive,
    is_file,
    read_archive,
    read_array,
)
from tilewright_runtime.command.flags import add_entry, add_inputs
from tilewright_runtime.command.specs import Spec, admits, parse_spec
from tilewright_runtime.dtypes import find_dtype
from tilewright_runtime.examples import aligned, random_array
from tilewright_runtime.format.signature import describe_tensor
from tilewright_tools.flags import add_caching, caching
from tilewright_tools.sources import check_caching, input_names, is_python


@dataclass(frozen=True)
class Example:
    spec: Spec
    """The type to compile for, which may have dynamic sizes."""
    values: np.ndarray


def add_source_flags(parser: argparse.ArgumentParser, kinds: str) -> None:
    parser.add_argument("source", help=kinds)
    add_inputs(
        parser,
        "a .npy or .npz file, a SPEC for seeded random values, or SPEC=X to compile for a "
        "dynamic SPEC and call with X, as in 'f32[batch,784]=x.npy'",
    )
    add_caching(parser)
    add_entry(parser)


def read_examples(args: argparse.Namespace) -> list[Example]:
    check_caching(args)
    names, archives = [], list(filter(is_archive, args.input))
    if archives:  # a function may have further parameters, with defaults
        count = len(args.input) + sum(len(read_archive(each)) - 1 for each in archives)
        names = input_names(args.source, caching(args), args.entry)[:count]
    read = in_order(args.input, names, _read)
    return [x if isinstance(x, Example) else _of_values(x, archives[0]) for x in read]


def specs_for(source: str, examples: Sequence[Example]) -> list[Spec]:
    """Returns the types to compile for, or none if the source has its own, which must then fit."""
    has_types = not is_python(source) and not (examples and is_forward_pass(source))
    return [] if has_types else [each.spec for each in examples]


def _read(text: str, seed: int) -> Example:
    written, is_pair, given = text.partition("=")
    if not is_pair or is_file(written):
        written, given = ("", text) if is_file(text) else (text, "")
    if not given:
        spec = parse_spec(written)
        return Example(spec, aligned(random_array(spec.dtype, spec.example_shape, seed)))
    return _of_values(read_array(given, seed), given, written)


def _of_values(values: np.ndarray, given: str, written: str = "") -> Example:
    if (dtype := find_dtype(values.dtype)) is None:
        raise UsageError(f"{given} holds {values.dtype}, which no program takes")
    spec = parse_spec(written) if written else Spec(dtype, values.shape)
    if not admits(spec, Spec(dtype, values.shape)):
        raise UsageError(
            f"{given} is {describe_tensor(dtype, values.shape)}, which does not fit {written}"
        )
    return Example(spec, values)
