"""The header, the example and the CMake package of an exported library."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from tilewright.codegen.library.c_interface import MAX_RANK
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Status
from tilewright_runtime.dtypes import DTYPES
from tilewright_runtime.examples import shapes_for
from tilewright_runtime.format.manifest import Manifest

_TEMPLATES = {"header.h": "{}.h", "example.c": "{}_example.c", "config.cmake": "{}Config.cmake"}


def write_sources(
    name: str, manifest: Manifest, cpus: Sequence[str], draft: Callable[[str], Path]
) -> None:
    """Renders each template into the path that `draft` returns for the file's name."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters["comment"] = _comment
    facts = {
        "name": name,
        "model": manifest.name,
        "cpus": cpus,
        "entries": [
            {
                "name": entry,
                "signature": each.signature,
                "alignments": each.alignments,
                "outputs": list(
                    zip(each.signature.output_names, each.signature.outputs, strict=True)
                ),
                "shapes": shapes_for(each.signature),
            }
            for entry, each in manifest.by_entry().items()
        ],
        "dtypes": [(DTYPES[each], code) for each, code in DTYPE_CODES.items()],
        "statuses": [each for each in Status if each is not Status.INTERRUPTED],
        "max_rank": MAX_RANK,
    }
    for template, file in _TEMPLATES.items():
        draft(file.format(name)).write_text(pages.get_template(template).render(facts), "ascii")


def _comment(text: object) -> str:
    """Replaces whatever could end a C comment, start one, join lines, or form a trigraph."""
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", str(text))
