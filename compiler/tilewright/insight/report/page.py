"""Puts a report's data, style and script into one HTML file.

The data is compressed JSON in base64, and the script shows it as text nodes only. So no name or
line of source can become markup.
"""

import base64
import gzip
import html
import json
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

_SCRIPTS = ("elements.js", "charts.js", "diff.js", "explorer.js", "main.js")


def render(contents: Mapping[str, Any]) -> str:
    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    packed = gzip.compress(json.dumps(contents, separators=(",", ":")).encode(), 6, mtime=0)
    return Template(read("page.html")).substitute(
        title=html.escape(contents["name"]),
        style=read("page.css"),
        data=base64.b64encode(packed).decode(),
        script="\n".join(map(read, _SCRIPTS)),
    )
