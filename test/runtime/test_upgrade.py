"""What `upgrade` derives for files of earlier formats."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from support import ROOT
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.costs import Amounts
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.upgrade import upgrade

FIXTURES = ROOT / "test/fixtures"


def upgraded(file, attachments):
    """The manifest of a fixture, if its first input were `positions` and it had these files."""
    with zipfile.ZipFile(FIXTURES / f"{file}.vmfb") as archive:
        fields = json.loads(archive.read("manifest.json"))
    fields["signature"]["inputs"][0]["name"] = "positions"
    upgrade(fields, dict.fromkeys(attachments, b'{"context": 8}'), [])
    return Manifest.from_json(fields)


@pytest.mark.parametrize(
    ("file", "attachments", "task"),
    [
        ("format9", ["language.json"], "causal"),
        ("format8", ["language.json"], "text-to-text"),
        ("format8", ["language.json", "speech.json"], "speech"),
        ("format9", ["embedding.json"], "embedding"),
        ("format9", [], None),
        ("format10", ["language.json"], None),
    ],
)
def test_only_an_old_files_task_follows_from_its_attachments(file, attachments, task):
    manifest = upgraded(file, attachments)
    assert (manifest.task, manifest.state_is_cache) == (task, task == "causal")
    assert manifest.query_positions == ["positions"] * (task == "causal")


def test_the_positions_of_the_queries_bound_the_keys():
    manifest, tensors = upgraded("format9", ["language.json"]), [np.array([3, 4, 8])]
    amounts = Amounts.of_call(manifest.signature, tensors, manifest.query_positions)
    assert (amounts("keys_seen"), amounts("keys_read")) == (6, 9)
    assert Amounts.of_call(manifest.signature, tensors)("min(keys_read, 100)") == 100


def test_what_an_old_file_lacks_is_a_field_that_is_never_stored():
    manifests = {path.stem: Artifact(path).manifest for path in FIXTURES.glob("*.vmfb")}
    assert {x for x in manifests if manifests[x].has_unguarded_library} == {"format7", "format8"}
    uncounted = {name.partition("-")[0] for name, each in manifests.items() if each.costs_notice}
    assert uncounted == {"format1", "format2", "format3"}
    keys = json.loads(manifests["format10"].to_json()).keys()
    for each in manifests.values():
        assert list(each.memory.scopes) == each.devices
        stored = Manifest.from_json(fields := json.loads(each.to_json()))
        assert fields.keys() == keys
        assert stored == replace(each, has_unguarded_library=False, costs_notice="")
