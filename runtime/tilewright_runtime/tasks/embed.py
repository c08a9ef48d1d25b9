"""`embed`: a vector for each text. A call takes many texts end to end, with no padding."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, TypeVar, cast

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.format.signature import ENTRY
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import (
    TOKENIZER,
    TruncationWarning,
    call,
    character_limit,
    import_extra,
    load_tokenizer,
    read_settings,
    require_unicode,
    task_state,
)
from tilewright_runtime.tasks.phases import phase
from tilewright_runtime.tasks.table import require_task

EMBEDDING = "embedding.json"

# So many texts or characters are tokenized together, which bounds the memory of their tokens.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 1 << 20

_Label = TypeVar("_Label")


@dataclass(frozen=True)
class Chat:
    """The template of a model that takes a text as a user's message, and a prompt as a system's."""

    template: str
    variables: dict[str, Any]
    is_structured: bool
    """Whether a message's content is a list of parts, and not a text."""

    def render(self, prompt: str, text: str) -> str:
        turns = [("system", prompt)] * bool(prompt) + [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": x}] if self.is_structured else x}
            for role, x in turns
        ]
        chat = import_extra("tilewright_runtime.tasks.text.chat", "embed")
        return chat.render(self.template, messages, self.variables)


@dataclass(frozen=True)
class Description:
    limit: int
    """The most tokens of one text."""
    pack: int
    """The most tokens of a call with several texts."""
    prompt: str = ""
    """The text that goes before each text."""
    pools_prompt: bool = True
    keeps_end: bool = False
    """Whether a long text loses its start, and not its end."""
    splits_special_tokens: bool = False
    chat: Chat | None = None


def embed(program: Program, texts: Iterable[str], *, prompt: str | None = None) -> np.ndarray:
    """Returns an f32 array with a row for each text, as sentence-transformers computes it.

    Args:
        program: An embedding model, compiled from an `hf:` source.
        texts: Of any lengths. A `TruncationWarning` says if one is cut at the model's limit.
        prompt: Goes before each text, as in "query: ". The default is the checkpoint's.

    Raises:
        UsageError: The program is no embedding model, or a text is none.
    """
    require_task(program, "embed")
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UsageError(f"expected a list of texts, got {type(texts).__name__}; write [text]")
    embedder = embedder_of(program)
    vectors, cut = embedder.vectors(program, texts, prompt)
    if cut:
        more = f", and so were {len(cut) - 1} more" * (len(cut) > 1)
        notice = f"text {cut[0]} was cut at the model's limit of {embedder.limit} tokens{more}"
        warnings.warn(notice, TruncationWarning, stacklevel=2)
    return vectors


def run_example(program: Program, text: str) -> None:
    embedder_of(program).vectors(program, [text])


class Embedder:
    def __init__(self, attachments: Mapping[str, bytes]) -> None:
        self._description = description = read_settings(attachments, EMBEDDING, Description)
        self.limit, self._most_characters = description.limit, character_limit(description.limit)
        splits = description.splits_special_tokens
        self._tokenizer = load_tokenizer(attachments[TOKENIZER], "embed", splits)
        side = "left" if description.keeps_end else "right"
        self._tokenizer.enable_truncation(self.limit, direction=side)

    def clipped(self, text: str) -> str:
        """Cuts a huge text before it is tokenized. One more character stays, as a sign of that."""
        kept = self._most_characters + 1
        return text[-kept:] if self._description.keeps_end else text[:kept]

    def vectors(
        self, program: Program, texts: Iterable[str], prompt: str | None = None
    ) -> tuple[np.ndarray, list[int]]:
        """Returns a row for each text, and the positions of the texts that were cut."""
        prompt = self._description.prompt if prompt is None else prompt
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt must be a text, got {type(prompt).__name__}")
        require_unicode(prompt, "the prompt")
        skipped, cut = self._count_skipped(prompt), list[int]()
        parts = [np.empty((0, cast(int, program.signature.outputs[0].shape[1])), np.float32)]
        for batch in batched(self._checked(texts), _TEXTS_AT_ONCE):
            with phase("tokenizing"):
                tokens = self._tokenize(batch, prompt, cut)
            parts += [call(program, ENTRY, *pack(x, skipped)) for x in self._packs(tokens)]
        return np.concatenate(parts), cut

    def _checked(self, texts: Iterable[str]) -> Iterator[tuple[int, str]]:
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise UsageError(f"text {number} is a {type(text).__name__}; expected a str")
            require_unicode(text := self.clipped(text), f"text {number}")
            yield number, text

    def _tokenize(
        self, batch: Sequence[tuple[int, str]], prompt: str, cut: list[int]
    ) -> list[list[int]]:
        encoded, closing, tokens = self._encode(prompt, [x for _, x in batch]), None, []
        for (number, text), each in zip(batch, encoded, strict=True):
            tokens.append(ids := each.ids)
            if not ids:
                raise UsageError(f"text {number} is empty once it is tokenized")
            is_cut = len(ids) == self.limit and bool(each.overflowing)
            if is_cut and self._description.chat:
                closing = self._closing(prompt) if closing is None else closing
                ids[len(ids) - len(closing) :] = closing
            if is_cut or len(text) > self._most_characters:
                cut.append(number)
        return tokens

    def _encode(self, prompt: str, texts: Sequence[str]) -> list[Any]:
        chat = self._description.chat
        whole = [chat.render(prompt, each) if chat else prompt + each for each in texts]
        return self._tokenizer.encode_batch_fast(whole, add_special_tokens=not chat)

    def _closing(self, prompt: str) -> list[int]:
        """Returns the tokens that the chat template puts after a text, which a cut text keeps."""
        one, other = (each.ids[::-1] for each in self._encode(prompt, ["0", "1 2 3 4"]))
        common = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in common][::-1]

    def _count_skipped(self, prompt: str) -> int:
        """Returns the number of each text's first tokens that the pooling leaves out."""
        if not prompt or self._description.pools_prompt or self._description.chat:
            return 0
        specials = self._tokenizer.encode(prompt).special_tokens_mask
        return len(specials) - specials[-1]

    def _packs(self, tokens: Sequence[list[int]]) -> Iterator[Sequence[list[int]]]:
        first = total = 0
        for at, each in enumerate(tokens):
            if total and total + len(each) > self._description.pack:
                yield tokens[first:at]
                first, total = at, 0
            total += len(each)
        yield tokens[first:]


def pack(texts: Sequence[Sequence[int]], skipped: int = 0) -> list[np.ndarray]:
    """Returns a call's arguments: the tokens, their positions, and each text's range to pool."""
    lengths = np.fromiter(map(len, texts), np.int64)
    ends = lengths.cumsum()
    tokens, starts = np.fromiter(chain.from_iterable(texts), np.int64), ends - lengths
    positions = np.arange(len(tokens)) - starts.repeat(lengths)
    return [tokens, positions, np.minimum(starts + skipped, ends - 1), ends]


def batched(texts: Iterable[tuple[_Label, str]], most: int) -> Iterator[list[tuple[_Label, str]]]:
    """Groups labelled texts, so many at a time, or fewer if they are long."""
    batch, characters = list[tuple[_Label, str]](), 0
    for each in texts:
        batch.append(each)
        if (characters := characters + len(each[1])) >= _CHARACTERS_AT_ONCE or len(batch) == most:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def embedder_of(program: Program) -> Embedder:
    return task_state(program, lambda: Embedder(program.attachments))
