"""Converts between text and token ids. A `Codec` needs the extra `generate`."""

import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from tilewright_runtime.errors import UsageError
from tilewright_runtime.tasks.common import import_extra, load_tokenizer, require_unicode
from tilewright_runtime.tasks.text.description import Description

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# `clean_up_tokenization_spaces` takes the outer spaces from each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# The end of a text that later characters could turn into one of those.
_UNDECIDED = re.compile(r" [ 'nvr]*\Z")


class Codec:
    def __init__(self, description: Description) -> None:
        self._description = description
        if description.chat_template is not None:
            _chat().RENDERER.start()  # it gets ready while the tokenizer loads
        assert description.tokenizer is not None
        splits = description.splits_special_tokens
        self._tokenizer = load_tokenizer(description.tokenizer, "generate", splits)

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode(tokens)
        return _cleaned(text) if self._description.cleans_spaces else text

    def token(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        description = self._description
        template = description.chat_template
        variables = {**description.special_tokens, **(variables or {})}
        if variables.get("tools") is not None:
            template = description.tool_template or template
        if template is None:
            raise UsageError(
                "the model has no chat template, so it takes no messages and no variables; "
                "pass plain text for it to continue"
            )
        description.check_characters(text := _chat().render(template, messages, variables))
        return self._ids(text, add_special_tokens=False)

    def stream(self, after: Sequence[int] = (), stop: Sequence[str] = ()) -> "TextStream":
        return TextStream(self._tokenizer, after, stop, self._description.cleans_spaces)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        require_unicode(text, "the prompt")
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        aliases = self._description.token_aliases
        return [aliases.get(each, each) for each in ids] if aliases else ids


def _chat() -> ModuleType:
    """Imports the chat renderer on first use: Jinja loads slowly, and many models never need it."""
    return import_extra("tilewright_runtime.tasks.text.chat", "generate")


class TextStream:
    """The text of tokens in whole characters, as it continues that of the tokens `after`.

    Whether a token starts with a space depends on those before it, so each piece is decoded
    together with the last. The library's `DecodeStream` would drop an unfinished end.
    """

    def __init__(
        self, tokenizer: Any, after: Sequence[int], stop: Sequence[str], cleans_spaces: bool
    ) -> None:
        self._tokenizer, self._stop, self._cleans_spaces = tokenizer, stop, cleans_spaces
        self._decoded, self._waiting = list(after), list[int]()
        self._ready = ""
        self._held = ""
        """The text after the ready one that may be the start of a stop text."""
        self._undecided = ""
        """The text after the held one whose spaces may still be cleaned up."""
        self.has_stopped = False

    def add(self, token: int, may_stop: bool = True) -> None:
        self._waiting.append(token)
        piece = self._waiting_text()
        if may_stop and self._stop:
            # A token may hold a stop text and then the first bytes of another character.
            text = self._unreleased(piece.rstrip(_UNFINISHED))
            if found := [text.index(each) for each in self._stop if each in text]:
                self._ready, self.has_stopped = self._ready + text[: min(found)], True
                return
        if piece and not piece.endswith(_UNFINISHED):
            self._decoded, self._waiting = self._waiting, []
            self._release(piece)

    def take(self, is_last: bool = False) -> str:
        """Returns the text that has been released since the last call."""
        text, self._ready = self._ready, ""
        if is_last and not self.has_stopped:
            text += self._unreleased(self._waiting_text())
            self._held, self._undecided, self._waiting = "", "", []
        return text

    def _unreleased(self, piece: str) -> str:
        return self._held + (_cleaned(self._undecided + piece) if self._cleans_spaces else piece)

    def _release(self, piece: str) -> None:
        """Makes ready all the text that no later token can change or turn into a stop text."""
        if self._cleans_spaces:
            piece = self._undecided + piece
            end = found.start() if (found := _UNDECIDED.search(piece)) else len(piece)
            piece, self._undecided = _cleaned(piece[:end]), piece[end:]
        text, longest = self._held + piece, max(map(len, self._stop), default=0)
        tails = range(max(len(text) - longest + 1, 0), len(text))
        begun = (at for at in tails if any(x[:-1].startswith(text[at:]) for x in self._stop))
        end = next(begun, len(text))
        self._ready, self._held = self._ready + text[:end], text[end:]

    def _waiting_text(self) -> str:
        old, new = map(self._tokenizer.decode, (self._decoded, self._decoded + self._waiting))
        # A prompt of token ids may end inside a character.
        return new[len(old if new.startswith(old) else old.rstrip(_UNFINISHED)) :]


def _cleaned(text: str) -> str:
    for each in _SPACED:
        text = text.replace(each, each.strip())
    return text
