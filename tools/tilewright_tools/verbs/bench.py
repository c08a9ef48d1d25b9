import argparse
import json
from typing import Any

import numpy as np

import tilewright_runtime
from tilewright_runtime import Program
from tilewright_runtime.text import duration, figure
from tilewright_runtime.timing import time_calls, warm_up
from tilewright_tools.arrays import read_arrays
from tilewright_tools.flags import add_timing_flags, existing_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_flags(parser)


def run(args: argparse.Namespace) -> None:
    program = tilewright_runtime.load(existing_program(args), args.threads)
    inputs = read_arrays(args.input)
    warm_up(program, inputs, args.seconds)
    times = time_calls(program, inputs, args.seconds)
    best, low, median, high, worst = map(float, np.percentile(times, [0, 10, 50, 90, 100]))
    operations, moved = (_total(program, inputs, each) for each in ("operations", "bytes"))
    gflops, gbytes = (None if each is None else each / median / 1e9 for each in (operations, moved))
    if args.json:
        seconds = {"median": median, "min": best, "p10": low, "p90": high, "max": worst}
        rates = {"gflop_per_second": gflops, "gb_per_second": gbytes}
        counts = {"calls": len(times), "operations": operations, "bytes": moved}
        print(
            json.dumps(
                {"name": program.manifest.name, "seconds": seconds} | counts | rates, indent=2
            )
        )
        return
    print(f"latency     median {duration(median)} over {len(times):,} calls")
    print(f"spread      {duration(low)} to {duration(high)} for 80% of them; best {duration(best)}")
    if program.manifest.memory is None:
        print("This file is older than the counts of work; compile it again for GFLOP/s and GB/s.")
        return
    print(f"arithmetic  {figure(gflops)} GFLOP/s")
    print(f"memory      {figure(gbytes)} GB/s")


def _total(program: Program, inputs: list[Any], field: str) -> int | None:
    manifest, amounts = program.manifest, program.amounts(inputs)
    if manifest.memory is None:
        return None
    parts = [amounts(getattr(manifest.dispatches[x].work, field)) for x in manifest.memory.launches]
    return None if None in parts else sum(filter(None, parts))
