"""The child process of `chat`: the dialect of Jinja that `transformers` defines, with limits.

It reads a template and its variables from each line, and answers with a line. It imports nothing
of Tilewright, so that it starts quickly.
"""

import json
import os
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import markupsafe
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_SECONDS = 2
LIBRARY_PATH = os.pathsep.join(str(Path(x.__path__[0]).parent) for x in (jinja2, markupsafe))
# A text may have this many characters, and four for each of its request's.
_MAX_CHARACTERS = 1 << 18
_MAX_BYTES = 1 << 30


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY or hard > _MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends the process, even in a loop of C
    for request in sys.stdin:
        signal.alarm(MAX_SECONDS)
        try:
            template, variables = json.loads(request)
            reply = {"text": _render(template, variables, _MAX_CHARACTERS + 4 * len(request))}
        except MemoryError:
            reply = {"error": f"it needs more than {_MAX_BYTES >> 20} MiB of memory"}
        except Exception as error:  # a template is a program, and can raise anything
            reply = {"error": f"{error!s:.1000}"}
        signal.alarm(0)
        print(json.dumps(reply), flush=True)


def _render(template: str, variables: dict[str, Any], limit: int) -> str:
    pieces, length = [], 0
    for piece in _compiled(template).generate(variables):
        if (length := length + len(piece)) > limit:
            _refuse(f"it writes more than {limit:,} characters")
        pieces.append(piece)
    return "".join(pieces)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(
        extensions=[loopcontrols, _GenerationTag], lstrip_blocks=True, trim_blocks=True
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda how: datetime.now().strftime(how)}
    return sandbox.from_string(template, helpers | {"namespace": _Variables})


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also hides the methods of classes: those of `dict` change any dict."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, type):
            return attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, type):
            return self.getattr(obj, str(argument))
        return super().getitem(obj, argument)


class _Variables(Namespace):
    """A namespace without private names. Jinja would call what is stored under `__html__`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} in a namespace is unsafe")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        parser.stream.skip()
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which sorts the keys and escapes for HTML."""
    if unknown := options.keys() - {"indent", "separators", "sort_keys"}:
        raise SecurityError(f"the option {min(unknown)!r} of tojson is unsafe")
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


if __name__ == "__main__":
    main()
