"""`embed`: a vector for each text. A call takes many texts end to end, with no padding."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import cast

import numpy as np

from tilewright_runtime.artifact import EMBEDDING
from tilewright_runtime.errors import UsageError
from tilewright_runtime.phases import phase
from tilewright_runtime.program import Program
from tilewright_runtime.signature import ENTRY
from tilewright_runtime.tasks import (
    TOKENIZER,
    call,
    load_tokenizer,
    read_settings,
    require_task,
    require_unicode,
)

# So many texts are tokenized together, which bounds the memory of their tokens.
_TEXTS_AT_ONCE = 1024


class TruncationWarning(UserWarning):
    """A text was longer than the model's limit, and its end was left out."""


@dataclass(frozen=True)
class Description:
    limit: int
    """The most tokens of one text."""
    pack: int
    """A call takes further texts while it has at most so many tokens."""
    prompt: str = ""
    """It goes before each text."""
    pools_prompt: bool = True


def embed(program: Program, texts: Iterable[str], *, prompt: str | None = None) -> np.ndarray:
    """An f32 array with a row for each text, as sentence-transformers computes it.

    Args:
        program: An embedding model, compiled from an `hf:` source.
        texts: Of any lengths. A `TruncationWarning` says if one is cut at the model's limit.
        prompt: Goes before each text, as in "query: ". The default is the checkpoint's.

    Raises:
        UsageError: The program is no embedding model, or a text is none.
    """
    require_task(program, EMBEDDING)
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise UsageError(f"expected a list of texts, got {type(texts).__name__}; write [text]")
    embedder = embedder_of(program)
    vectors, cut = embedder.vectors(program, texts, prompt)
    if cut:
        more = f", and so were {len(cut) - 1} more" * (len(cut) > 1)
        notice = f"text {cut[0]} was cut at the model's limit of {embedder.limit} tokens{more}"
        warnings.warn(notice, TruncationWarning, stacklevel=2)
    return vectors


class Embedder:
    def __init__(self, attachments: Mapping[str, bytes]) -> None:
        self._description = read_settings(attachments, EMBEDDING, Description)
        self.limit = self._description.limit
        self._tokenizer = load_tokenizer(attachments[TOKENIZER], "embed")
        self._tokenizer.enable_truncation(self.limit)

    def vectors(
        self, program: Program, texts: Iterable[str], prompt: str | None = None
    ) -> tuple[np.ndarray, list[int]]:
        """With the positions of the texts that were cut."""
        prompt = self._description.prompt if prompt is None else prompt
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt must be a text, got {type(prompt).__name__}")
        require_unicode(prompt, "the prompt")
        skipped, cut, numbered = self._count_skipped(prompt), list[int](), enumerate(texts)
        parts = [np.empty((0, cast(int, program.signature.outputs[0].shape[1])), np.float32)]
        while batch := list(islice(numbered, _TEXTS_AT_ONCE)):
            with phase("tokenizing"):
                tokens = self._tokenize(batch, prompt, cut)
            parts += [call(program, ENTRY, *pack(x, skipped)) for x in self._packs(tokens)]
        return np.concatenate(parts), cut

    def _tokenize(
        self, batch: Sequence[tuple[int, str]], prompt: str, cut: list[int]
    ) -> list[list[int]]:
        for number, text in batch:
            if not isinstance(text, str):
                raise UsageError(f"text {number} is a {type(text).__name__}; expected a str")
            require_unicode(text, f"text {number}")
        encoded = self._tokenizer.encode_batch_fast([prompt + text for _, text in batch])
        for (number, _), each in zip(batch, encoded, strict=True):
            if not len(each):
                raise UsageError(f"text {number} is empty once it is tokenized")
            if len(each) == self.limit and each.overflowing:
                cut.append(number)
        return [each.ids for each in encoded]

    def _count_skipped(self, prompt: str) -> int:
        """The first tokens of each text that the pooling leaves out."""
        if not prompt or self._description.pools_prompt:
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
    """The program's arguments: the tokens, their positions, and each text's range to pool."""
    lengths = np.fromiter(map(len, texts), np.int64)
    ends = lengths.cumsum()
    tokens, starts = np.fromiter(chain.from_iterable(texts), np.int64), ends - lengths
    positions = np.arange(len(tokens)) - starts.repeat(lengths)
    return [tokens, positions, np.minimum(starts + skipped, ends - 1), ends]


_embedders: "weakref.WeakKeyDictionary[Program, Embedder]" = weakref.WeakKeyDictionary()


def embedder_of(program: Program) -> Embedder:
    return _embedders.get(program) or _embedders.setdefault(program, Embedder(program.attachments))
