"""Collects a report's data in the form that the page's script reads."""

import linecache
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from tilewright.analysis.costs import memory_report
from tilewright.analysis.costs.memory_report import plan_of
from tilewright.analysis.disassembly import elf, gpu_code
from tilewright.analysis.disassembly.instructions import assembly
from tilewright.insight.profile import Profile
from tilewright.insight.report.lineage import Lineage
from tilewright.mlir.locations import stored_path
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import DispatchInfo, Manifest
from tilewright_runtime.tracing.events import Command, Event, memory_change


def contents(
    artifact: Artifact,
    manifest: Manifest,
    lineage: Lineage,
    amounts: Amounts,
    profile: Profile | str,
    sources: Collection[str],
) -> dict[str, Any]:
    """Returns the data for one entry point. `profile` may be a string that says why there is none.

    Only the files in `sources` are embedded, since a location can name any file and reports are
    passed around.
    """
    dispatches = [_with_full_path(each, lineage) for each in manifest.dispatches]
    for each in dispatches:  # this adds the dispatches that IREE formed, which no pass of ours saw
        file, _, line = (each.source or ":0").rpartition(":")
        if file or each.module:
            lineage.kernels[file, int(line), each.module][each.name] = None
    sites = list(dict.fromkeys([*lineage.views, *lineage.kernels]))
    targets = [
        manifest.target.cpu if manifest.target else "",
        manifest.gpu.name if manifest.gpu else "",
    ]
    return {
        "name": manifest.title,
        "signature": str(manifest.signature),
        "target": " and ".join(filter(None, targets)),
        "sizes": amounts.known,
        "dispatches": list(map(asdict, dispatches)),
        "layers": list(map(asdict, manifest.layers)),
        **memory_report.summary(manifest, amounts),
        "files": {x: linecache.getlines(x) if x in sources else [] for x, _, _ in sites if x},
        "places": [
            {
                "file": site[0],
                "line": site[1],
                "module": site[2],
                "views": lineage.views[site],
                "kernels": list(lineage.kernels[site]),
            }
            for site in sites
        ],
        "passes": lineage.passes,
        "texts": list(lineage.texts),
        "assembly": _assembly(artifact),
        "whyNoProfile": profile if isinstance(profile, str) else None,
        "profile": None if isinstance(profile, str) else _timings(profile, manifest, amounts),
    }


def _with_full_path(dispatch: DispatchInfo, lineage: Lineage) -> DispatchInfo:
    """Replaces the manifest's relative path with the one at which the compiler read the source."""
    name, _, line = (dispatch.source or ":0").rpartition(":")
    named = (x for x in {x for x, _, _ in lineage.views} if x.endswith(name))
    if not name or not (files := sorted(x for x in named if stored_path(x) == name)):
        return dispatch
    file = max(files, key=lambda each: (each, int(line), dispatch.module) in lineage.views)
    return replace(dispatch, source=f"{file}:{line}")


def _assembly(artifact: Artifact) -> dict[str, str]:
    target, found = artifact.manifest.target, dict[str, str]()
    for library in artifact.libraries.values():
        assert target is not None
        found |= {x.name: assembly(x, target.architecture) for x in elf.functions(library)}
    if artifact.manifest.gpu:
        found |= gpu_code.by_kernel(artifact)
    return found


def _timings(profile: Profile, manifest: Manifest, amounts: Amounts) -> dict[str, Any]:
    origin = profile.events[-1].start
    return profile.to_json() | {
        "events": [asdict(each) | {"start": each.start - origin} for each in profile.events],
        "allocated": _steps([(x.start - origin, memory_change(x)) for x in profile.events]),
        "live": _steps(
            [(at - origin, size) for at, size in _lives(profile.events, manifest, amounts)]
        ),
    }


def _lives(
    events: Sequence[Event], manifest: Manifest, amounts: Amounts
) -> list[tuple[float, int]]:
    """Lists changes of live memory as (time, bytes). An intermediate tensor lives from its writer's
    start to its last reader's end."""
    launches = [each for each in events if each.command is Command.LAUNCH]
    first, last = ({x.dispatch: x for x in order} for order in (reversed(launches), launches))
    changes = []
    for each in plan_of(manifest).intermediates:
        if each.writer in first and (size := amounts(each.bytes)):
            end = max(last[x].end for x in (each.writer, *each.readers) if x in last)
            changes += [(first[each.writer].start, size), (end, -size)]
    return changes


def _steps(changes: Sequence[tuple[float, int]]) -> list[tuple[float, int]]:
    """Returns the time of each change, with the running total after it."""
    total = 0
    return [(at, total := total + size) for at, size in sorted(changes, key=lambda x: x[0]) if size]
