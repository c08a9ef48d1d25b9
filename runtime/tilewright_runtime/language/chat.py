"""Chat templates, in the dialect of Jinja that `transformers` defines."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilewright_runtime.errors import UsageError


def render(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """The text of the conversation, up to where the assistant's answer starts."""
    given = [{key: value for key, value in each.items() if value is not None} for each in messages]
    try:
        return _compiled(template).render(
            special_tokens, messages=given, add_generation_prompt=True, tools=None, documents=None
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UsageError(
            f"the model's chat template fails on these messages: {error}; "
            "change them, or format the prompt yourself and pass it as raw text"
        ) from error


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    # A template comes with a downloaded model, so it is not trusted.
    sandbox = ImmutableSandboxedEnvironment(
        extensions=[loopcontrols, _GenerationTag], lstrip_blocks=True, trim_blocks=True
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda how: datetime.now().strftime(how)}
    return sandbox.from_string(template, helpers)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        parser.stream.skip()
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
