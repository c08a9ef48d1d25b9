"""Between text and token ids. Only this file and the chat templates need the extra `generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright_runtime.errors import UsageError
from tilewright_runtime.language import chat
from tilewright_runtime.language.description import Description
from tilewright_runtime.tasks import load_tokenizer, require_unicode

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Codec:
    def __init__(self, description: Description) -> None:
        self._description = description
        if description.chat_template is not None:
            chat.RENDERER.start()  # it gets ready while the tokenizer loads
        assert description.tokenizer is not None
        self._tokenizer = load_tokenizer(description.tokenizer, "generate")

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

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
        return self._ids(chat.render(template, messages, variables), add_special_tokens=False)

    def stream(self, after: Sequence[int] = (), stop: Sequence[str] = ()) -> "TextStream":
        return TextStream(self._tokenizer, after, stop)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        require_unicode(text, "the prompt")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


class TextStream:
    """The text of tokens in whole characters, as it continues that of the tokens `after`.

    Whether a token starts with a space depends on those before it, so each piece is decoded
    together with the last. The library's `DecodeStream` would drop an unfinished end.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._decoded, self._waiting = list(after), list[int]()
        self._ready = self._held = ""
        """What may be the start of a stop text is held back."""
        self.has_stopped = False

    def add(self, token: int, may_stop: bool = True) -> None:
        self._waiting.append(token)
        piece = self._waiting_text()
        if piece and not piece.endswith(_UNFINISHED):
            self._decoded, self._waiting = self._waiting, []
            self._release(self._held + piece, may_stop)

    def take(self, is_last: bool = False) -> str:
        """The text since it was last taken."""
        text, self._ready = self._ready, ""
        if is_last and not self.has_stopped:
            text += self._held + self._waiting_text()
            self._held, self._waiting = "", []
        return text

    def _release(self, text: str, may_stop: bool) -> None:
        found = [text.index(each) for each in self._stop if may_stop and each in text]
        longest = max(map(len, self._stop), default=0)
        tails = range(max(len(text) - longest + 1, 0), len(text))
        begun = (at for at in tails if any(x[:-1].startswith(text[at:]) for x in self._stop))
        end = min(found) if found else next(begun, len(text))
        self._ready, self._held = self._ready + text[:end], text[end:]
        self.has_stopped = bool(found)

    def _waiting_text(self) -> str:
        old, new = map(self._tokenizer.decode, (self._decoded, self._decoded + self._waiting))
        # A prompt of token ids may end inside a character.
        return new[len(old if new.startswith(old) else old.rstrip(_UNFINISHED)) :]
