"""Runs chat templates in a child process.

A template is a program that comes with a downloaded model. Jinja's sandbox keeps it from Python's
objects, but only a process can be held to a time and to an amount of memory.
"""

import atexit
import dataclasses
import enum
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright_runtime.errors import Error, UsageError
from tilewright_runtime.system.locks import exclusive
from tilewright_runtime.tasks.text import templates

# Libraries know a message's reasoning by any of these, and templates by the first two.
_REASONING = ("reasoning_content", "thinking", "reasoning")


def render(
    template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """Returns the text of the conversation, up to where the assistant's answer starts."""
    scope = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    try:
        request = json.dumps(
            [template, scope | {"messages": list(map(_tidied, messages))}], default=_plain
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"a chat template takes only what JSON can hold: {error}") from error
    reply = RENDERER.ask(request)
    if "error" in reply:
        raise UsageError(
            f"the model's chat template fails on these messages: {reply['error']}; "
            "change them, or format the prompt yourself and pass it as raw text"
        )
    return reply["text"]


def _tidied(message: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in message.items() if value is not None}
    found = [given[key] for key in _REASONING if key in given]
    return {"thinking": found[0], **given, "reasoning_content": found[0]} if found else given


def _plain(value: Any) -> Any:
    """Converts a value for JSON. An image becomes a mere name, since templates only test for it."""
    match value:
        case Mapping():
            return dict(value)
        case np.generic():
            return value.item()
        case enum.Enum():
            return value.value
        case _ if callable(value):
            raise TypeError(f"give the JSON schema of {value!r}")
        case _ if dataclasses.is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        case _ if hasattr(value, "model_dump"):
            return value.model_dump()
    return f"<{type(value).__name__}>"


class _Renderer:
    """The child process. It is kept, since starting it takes as long as a short prompt does."""

    _process: "subprocess.Popen[str] | None"

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def start(self) -> "subprocess.Popen[str]":
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-S", templates.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"PYTHONPATH": templates.LIBRARY_PATH},
                    text=True,
                    start_new_session=True,  # out of the reach of Ctrl-C
                )
            return self._process

    def ask(self, request: str) -> dict[str, str]:
        with exclusive(self._lock):
            process, reply = self.start(), ""
            assert process.stdin is not None and process.stdout is not None
            try:
                print(request, file=process.stdin, flush=True)
                if reply := process.stdout.readline():
                    return json.loads(reply)
                if (status := process.wait()) == -signal.SIGALRM:
                    return {"error": f"it runs for more than {templates.MAX_SECONDS} s"}
                raise Error(f"the process that runs chat templates ended with status {status}")
            finally:
                if not reply:  # or else the next request would get this one's answer
                    self._stop()

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
        self._process = None

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._process = None


RENDERER = _Renderer()
