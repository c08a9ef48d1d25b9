"""Measures every section on this machine, and writes docs/benchmarks.md and the README's figures.

It first builds all the engines, on several cores. Then it times one section after another, each in
a process of its own, which saves its result after every case. Leave the machine idle meanwhile.
"""

import argparse
import datetime
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import pages
from built_files import ROOT, Files
from contests import Contest
from harness import cpu_description
from limits import CPUS
from results import Result
from sections import EXTRAS, SECTIONS, Section
from tilewright.toolchain.resolve_targets import resolve_target

# Each process that builds may need several GB.
_MAX_BUILDERS = 4
_SHARED_PACKAGES = ("torch", "transformers", "iree-base-compiler")
_ENVIRONMENT = {
    # A lower setting in the caller's shell would weaken PyTorch and Inductor.
    "OMP_NUM_THREADS": str(len(CPUS)),
    "MKL_NUM_THREADS": str(len(CPUS)),
    # Inductor's pool of compiling processes would start in the background of a race.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TQDM_DISABLE": "1",
    "PYTHONWARNINGS": "ignore",
}


@dataclass(frozen=True)
class Run:
    """What the processes of one run share."""

    folder: Path
    only: Sequence[str] = ()
    """The starts of the names of the cases to take. Without any, the run takes all."""
    is_smoke_test: bool = False

    def files(self) -> Files:
        packages = (*_SHARED_PACKAGES, *(name for each in EXTRAS.values() for name in each))
        versions = (f"{name} {_version(name)}" for name in packages)
        return Files(self.folder, [_host_cpu(), *versions])

    def result_path(self, section: Section) -> Path:
        return self.folder / ("smoke" if self.is_smoke_test else "results") / f"{section.name}.json"

    def results(self) -> dict[str, Result]:
        paths = {name: self.result_path(each) for name, each in SECTIONS.items()}
        return {name: Result.load(path) for name, path in paths.items() if path.exists()}

    def pending(self, section: Section) -> list[str]:
        """Returns the chosen cases of a section that have neither been measured nor failed."""
        result, cases = Result.load(self.result_path(section)), _cases(section)
        if self.only:
            cases = [each for each in cases if each.startswith(tuple(self.only))]
        elif self.is_smoke_test:
            cases = cases[:1]
        return [x for x in cases if x not in result.measured and x not in result.failures]


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(argv)
    run = Run(flags.folder.resolve(), flags.cases, flags.smoke)
    if not flags.write:
        chosen = [SECTIONS[name] for name in flags.sections or SECTIONS]
        _require_peers(chosen)
        # Inductor compiles the number of threads into its code, so a shared cache could weaken it.
        inductor_cache = run.folder / f"inductor-{len(CPUS)}-threads"
        os.environ.update(_ENVIRONMENT, TORCHINDUCTOR_CACHE_DIR=str(inductor_cache))
        for section in chosen:
            start_result(run, section, flags.resume)
        _build_all(run, chosen)
        for section in chosen:
            _time_section(run, section)
    results = run.results()
    lacking = [x for x in SECTIONS if x not in results or not results[x].is_complete]
    if flags.write or not (lacking or flags.smoke):
        try:
            pages.write(ROOT, results)
        except pages.MixedResults as error:
            sys.exit(f"{error}. Measure all the sections on one of them.")
        print(f"Wrote {pages.PAGE} and {pages.README}.")
    elif not flags.smoke:
        print(f"The page stays as it is, since these are incomplete: {', '.join(lacking)}.")
        print("--resume measures the rest, and --write writes the page without it.")
    if not flags.write:
        # A section whose process could not even list its cases has none.
        failed = [x.name for x in chosen if results[x.name].failures or not results[x.name].cases]
        if failed:
            sys.exit(f"failed: {', '.join(failed)}")


def start_result(run: Run, section: Section, is_resumed: bool) -> None:
    """Saves a result that holds only the earlier measurements which this run keeps."""
    packages = (*_SHARED_PACKAGES, *(name for each in section.extras for name in EXTRAS[each]))
    git = ["git", "rev-parse", "--short", "HEAD"]
    result = Result(
        machine=f"{cpu_description()} (`{_host_cpu()}`)",
        date=datetime.date.today().isoformat(),
        commits=[subprocess.run(git, cwd=ROOT, capture_output=True, text=True).stdout.strip()],
        versions={name: found for name in packages if (found := _version(name))},
    )
    path = run.result_path(section)
    if (is_resumed or run.only) and path.exists():
        earlier = Result.load(path)
        if (earlier.machine, earlier.versions) == (result.machine, result.versions):
            if is_resumed and earlier.is_complete:
                return
            again = () if is_resumed else tuple(run.only)
            result.measured = {k: x for k, x in earlier.measured.items() if not k.startswith(again)}
            if result.measured:
                result.commits += earlier.commits
    result.save(path)


@torch.no_grad()
def build(run: Run, sections: Sequence[Section], claims: Path) -> None:
    """Builds the engines of each pending case that no other process has claimed."""
    files = run.files()
    for section in sections:
        for case in run.pending(section):
            try:
                (claims / f"{section.name} {case}").touch(exist_ok=False)
            except FileExistsError:
                continue
            start = time.perf_counter()
            try:
                for _ in _contests(section, case, files):
                    pass
            except Exception:  # the timing phase tries again, and records the failure
                traceback.print_exc()
            _report(f"built {section.name}: {case}", start)


@torch.no_grad()
def measure(run: Run, section: Section) -> None:
    """Times the pending cases of a section, and saves its result after each."""
    files, path = run.files(), run.result_path(section)
    result, rounds = Result.load(path), 1 if run.is_smoke_test else section.rounds
    result.cases = _cases(section)
    result.save(path)
    for case in run.pending(section):
        # This record is what remains if an engine crashes the process.
        result.failures[case] = "its process ended"
        result.save(path)
        start = time.perf_counter()
        try:
            contests = _contests(section, case, files)
            result.measured[case] = [each.run(rounds, section.pause) for each in contests]
            del result.failures[case]
        except Exception as error:
            traceback.print_exc()
            result.failures[case] = f"{type(error).__name__}: {error}".splitlines()[0]
        result.save(path)
        _report(f"timed {section.name}: {case}", start)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    add("--cases", nargs="+", default=[], metavar="START", help="only those whose name starts so")
    add("--resume", action="store_true", help="keep the saved results, and measure what they lack")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--smoke", action="store_true", help="one round of each section's first case; no page")
    mode("--write", action="store_true", help="only write the page, from the saved results")
    add("--folder", type=Path, default=ROOT / "build/benchmarks", help="for results and files")
    flags = parser.parse_args(argv)
    if unknown := set(flags.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}; expected one of {', '.join(SECTIONS)}")
    if flags.cases and len(flags.sections) != 1:
        parser.error("--cases needs exactly one section")
    return flags


def _require_peers(sections: Sequence[Section]) -> None:
    for section in sections:
        for extra in section.extras:
            if missing := [name for name in EXTRAS[extra] if _version(name) is None]:
                sys.exit(f"{section.name} needs {', '.join(missing)}: pip install '.[{extra}]'")
        if missing := [name for name in section.commands if not shutil.which(name)]:
            sys.exit(f"{section.name} needs the command {missing[0]} on the PATH")


def _build_all(run: Run, sections: Sequence[Section]) -> None:
    start = time.perf_counter()
    run.files().remove_stale()
    with TemporaryDirectory() as claims:
        count = min(len(CPUS), _MAX_BUILDERS)
        for builder in [_started(build, run, sections, Path(claims)) for _ in range(count)]:
            builder.join()
    _report("built everything", start)


def _time_section(run: Run, section: Section) -> None:
    """Runs a section's process, and after a crash in one case another for the cases that follow."""
    start, crashes = time.perf_counter(), 0
    while True:
        process = _started(measure, run, section)
        process.join()
        result = Result.load(run.result_path(section))
        if not process.exitcode or len(result.failures) == crashes:
            break
        crashes = len(result.failures)
    print(f"\n## {section.heading}\n\n{pages.table(section, result)}\n", flush=True)
    _report(f"timed all of {section.name}", start)


def _started(function: Callable[..., None], *arguments: object) -> BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    return process


def _cases(section: Section) -> list[str]:
    return list(importlib.import_module(f"sections.{section.name}").CASES)


def _contests(section: Section, case: str, files: Files) -> Iterator[Contest]:
    """Seeds PyTorch first, so that a model's random weights are those of its built files."""
    module = importlib.import_module(f"sections.{section.name}")
    torch.manual_seed(0)
    return module.contests(case, files)


def _host_cpu() -> str:
    """Returns LLVM's name for this CPU. A virtual machine's own name omits the generation."""
    return resolve_target("host").name


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _report(what: str, start: float) -> None:
    print(f"{what} ({time.perf_counter() - start:.0f} s)", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
