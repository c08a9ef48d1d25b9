"""Between text and token ids. Only this file and `chat` need the extra `generate`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from tilewright_runtime.errors import LoadError, UsageError
from tilewright_runtime.language import chat
from tilewright_runtime.language.description import Description

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Codec:
    def __init__(self, description: Description) -> None:
        self._description = description
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(description.tokenizer)
        except Exception as error:  # the library raises the base class
            raise LoadError(
                f"cannot read the program's tokenizer ({error}); upgrade the package tokenizers"
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        template, special = self._description.chat_template, self._description.special_tokens
        if template is None:
            raise UsageError(
                "the model has no chat template, so it takes no messages and no system text; "
                "pass plain text for it to continue"
            )
        return self._ids(chat.render(template, messages, special), add_special_tokens=False)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens` in whole characters, as it continues that of the tokens `after`.

        Whether a token starts with a space depends on those before it, so each piece is decoded
        together with the last. The library's `DecodeStream` would drop an unfinished end.
        """
        shown, waiting = list(after), []
        for token in tokens:
            waiting.append(token)
            piece = self._added_text(shown, waiting)
            if piece and not piece.endswith(_UNFINISHED):
                shown, waiting = waiting, []
                yield piece
        if waiting and (piece := self._added_text(shown, waiting)):
            yield piece

    def _added_text(self, shown: list[int], waiting: list[int]) -> str:
        old, new = self._tokenizer.decode(shown), self._tokenizer.decode(shown + waiting)
        # A prompt of token ids may end inside a character.
        return new[len(old if new.startswith(old) else old.rstrip(_UNFINISHED)) :]

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"the prompt is not valid Unicode at character {error.start}; pass it as UTF-8"
            ) from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
