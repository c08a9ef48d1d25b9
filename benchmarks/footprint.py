"""The peak memory of a `tilewright` command, with all the processes that it starts."""

import contextlib
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil

_SAMPLE_SECONDS = 0.02


@dataclass
class Footprint:
    resident: int = 0
    """The resident bytes of all the processes. A page that two of them map counts twice."""
    anonymous: int = 0
    """The resident bytes without mapped files, which the system can drop and read again."""


def footprint(*arguments: object) -> Footprint:
    command = [sys.executable, "-m", "tilewright_tools", *map(str, arguments)]
    peak = Footprint()
    with TemporaryFile("w+") as log:
        child = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):  # one has just ended
                _sample(child, peak)
            time.sleep(_SAMPLE_SECONDS)
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"the command failed: {log.read()}")
    return peak


def _sample(root: psutil.Process, peak: Footprint) -> None:
    family = [root, *root.children(recursive=True)]
    sizes = [each.memory_info() for each in family]
    peak.resident = max(peak.resident, sum(each.rss for each in sizes), *map(_high_water, family))
    peak.anonymous = max(peak.anonymous, sum(each.rss - each.shared for each in sizes))


def _high_water(process: psutil.Process) -> int:
    """Catches a peak between two samples. `getrusage` would count the parent's memory too."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
