"""Runs PyTorch's operator samples through the compiler, and writes docs/operators.md.

Each operator runs in a process of its own, so that a crash or a hang is one outcome among others.
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import signal
import sys
import textwrap
from collections import Counter
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path

import torch
from samples import BATCH, DTYPES, LEFT_OUT, Outcome, examine, is_ours, names_for

from tilewright.toolchain.resolve_targets import resolve_target

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
SURVEYED = ("f32", "i64", "bool", "f16", "bf16")
SECONDS_FOR_ONE = 300


def survey(jobs, *settings):
    """Yields each (name, dtype) with its outcome."""
    context, waiting, running = multiprocessing.get_context("fork"), list(jobs), {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            job, (reader, writer) = waiting.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(writer, *job, *settings))
            child.start()
            writer.close()
            running[reader] = job, child
        for reader in wait(list(running)):
            job, child = running.pop(reader)
            try:
                outcome = reader.recv()
            except EOFError:
                outcome = None
            child.join()
            yield job, outcome or Outcome("crashed", f"exit status {child.exitcode}")


def _child(pipe, name, dtype, count, *settings):
    signal.alarm(SECONDS_FOR_ONE if 0 < count <= BATCH else 12 * SECONDS_FOR_ONE)
    pipe.send(examine(name, dtype, count, *settings))


def write_page(outcomes, count):
    lines = [
        "# Operators",
        "",
        textwrap.fill(
            "`python test/operators/survey.py --page` writes this page. It runs PyTorch's own "
            f"operator samples (`op_db`), {count} of each, beside eager PyTorch. An operator is "
            "*right* if every sample is, and *refused* if any gets a `tw.Error`. What "
            f"`torch.export` declines is not counted, nor are these kinds: {', '.join(LEFT_OUT)}.",
            100,
        ),
        "",
        "| type | right | refused | wrong | crashed | share that is right |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for dtype in SURVEYED:
        tally = Counter(each.verdict for (_, of), each in outcomes.items() if of == dtype)
        counts = [tally[verdict] for verdict in ("right", "refused", "wrong", "crashed")]
        lines.append(
            f"| {dtype} | {' | '.join(map(str, counts))} | {counts[0] / sum(counts):.1%} |"
        )
    lines += ["", "## Refused", "", "| operator | types | because |", "| --- | --- | --- |"]
    right = []
    for name in sorted({name for name, _ in outcomes}, key=str.lower):
        own = {d: outcomes[name, d] for d in SURVEYED if (name, d) in outcomes}
        failed = {d: each for d, each in own.items() if each.verdict not in ("right", "declined")}
        if failed:
            reason = re.sub(r"\S+:\d+: ", "", next(iter(failed.values())).detail.splitlines()[-1])
            reason = re.sub(r"^'.*?': | is not among .*", "", reason.strip())
            lines.append(f"| `{name}` | {', '.join(failed)} | {reason} |")
        elif any(each.verdict == "right" for each in own.values()):
            right.append(f"`{name}`")
    lines += ["", "## Right in every type", "", textwrap.fill(", ".join(right), 100)]
    PAGE.write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=SURVEYED)
    parser.add_argument("--samples", type=int, default=3, help="of each operator; 0 is all")
    parser.add_argument("--ours", action="store_true", help="only those decomposed by hand")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="host", help="one that this machine runs")
    parser.add_argument("--log", type=Path, help="keeps outcomes; the right ones are not run again")
    parser.add_argument("--page", action="store_true", help="rewrite the page in docs/")
    options = parser.parse_args()
    torch.set_num_threads(1)  # its pool would not survive a fork
    resolve_target("host")
    examine("add", "f32", 1)  # loads all that the children need

    outcomes, is_wanted = {}, functools.cache(is_ours) if options.ours else bool
    if options.log and options.log.exists():
        for name, dtype, outcome in map(json.loads, options.log.read_text().splitlines()):
            outcomes[name, dtype] = Outcome(**outcome)
    jobs = [
        (name, dtype)
        for dtype in options.dtypes
        for name in filter(is_wanted, names_for(dtype))
        if name in options.names
        or (not options.names and outcomes.get((name, dtype), Outcome("")).verdict != "right")
    ]
    with open(options.log or os.devnull, "a") as log:
        for job, outcome in survey(jobs, options.samples, options.seed, options.target):
            outcomes[job] = outcome
            print(json.dumps([*job, asdict(outcome)]), file=log, flush=True)
            if outcome.verdict != "right":
                print(*job, outcome.verdict, " ".join(outcome.detail.split())[:400], flush=True)
    print(dict(Counter(each.verdict for each in outcomes.values())))
    if options.page:
        write_page(outcomes, options.samples)
    return any(each.verdict in ("wrong", "crashed") for each in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
