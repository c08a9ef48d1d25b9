"""Brings a file of an earlier format up to the current one, as it is loaded.

No other module reads a format's version. A field that an old manifest lacks takes its default from
`Manifest` if that describes the old program correctly, and is derived here otherwise. What an old
file cannot provide becomes an explicit field, such as `has_unguarded_library`.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.costs import UNKNOWN, MemoryPlan, Scope
from tilewright_runtime.format.manifest import CPU, FORMAT_VERSION, GPU

_Fields = dict[str, Any]


def upgrade(manifest: _Fields, attachments: dict[str, bytes], libraries: Iterable[bytes]) -> None:
    """Updates a manifest's JSON and the attachments in place, given the file's native libraries."""
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise LoadError(
            f"it has format version {version}, and this runtime reads up to {FORMAT_VERSION}; "
            "upgrade Tilewright"
        )
    if version < 4:
        _add_memory_plan(manifest)
    if version < 10:
        _add_task(manifest, attachments)
        if language := attachments.get("language.json"):
            attachments["language.json"] = _with_convention(json.loads(language))
        # The guards arrived during format 9, so the version alone does not tell.
        manifest["has_unguarded_library"] = any(b"tw_is_inside_call" not in x for x in libraries)


def _add_memory_plan(manifest: _Fields) -> None:
    """Adds a plan that knows only the bytes of the weights, and launches in program order."""
    scopes = {}
    for device in (name for name, key in ((GPU, "gpu"), (CPU, "target")) if manifest.get(key)):
        weights = sum(x["bytes"] for x in manifest["weights"] if x.get("device", CPU) == device)
        scopes[device] = dict.fromkeys(Scope, UNKNOWN) | {Scope.WEIGHTS: str(weights)}
    manifest["memory"] = asdict(MemoryPlan(scopes, [], list(range(len(manifest["dispatches"])))))
    manifest["costs_notice"] = (
        "this file is older than the memory plans and the counts of work; compile it again"
    )


def _add_task(manifest: _Fields, attachments: dict[str, bytes]) -> None:
    """Derives the task from the attachments and the number of entry points."""
    if "speech.json" in attachments:
        manifest["task"] = "speech"
    elif "language.json" in attachments and manifest.get("other_entries"):
        manifest["task"] = "text-to-text"
    elif "language.json" in attachments:
        names = [each["name"] for each in manifest["signature"]["inputs"]]
        positions = [name for name in names if name.endswith("positions")]
        manifest.update(task="causal", state_is_cache=True, query_positions=positions)
    elif "embedding.json" in attachments:
        manifest["task"] = "embedding"


def _with_convention(language: _Fields) -> bytes:
    """Names a language model's calling convention, and describes its cache as pages."""
    if language.get("start_tokens"):
        source = {"pages": 1, "holds": "source", "can_rewind": False}
        paging = {"pools": [{"pages": language["slots"]}, source], "page": 1}
        added = {"convention_name": "masked", "paging": paging}
    elif language.get("paging"):
        added = {"convention_name": "paged"}
    else:
        paging = {"pools": [{"pages": 1}], "page": language["context"]}
        added = {"convention_name": "contiguous", "paging": paging}
    return json.dumps(language | added).encode()
