"""What all the generations of one program share: its tokenizer and its scheduler."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from tilewright_runtime.errors import UsageError
from tilewright_runtime.format.signature import Signature
from tilewright_runtime.program import Program
from tilewright_runtime.tasks.common import task_state
from tilewright_runtime.tasks.text.codec import Codec
from tilewright_runtime.tasks.text.description import Description
from tilewright_runtime.tasks.text.scheduler import Scheduler

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray


def model_of(program: Program) -> "Model":
    """Returns the one model of a program and all its entry points."""

    def make() -> Model:
        signatures = {name: program[name].signature for name in program.entries}
        return Model.of(signatures, program.attachments)

    return task_state(program, make)


class Model:
    def __init__(self, description: Description, vocabulary: int) -> None:
        self.description, self._vocabulary = description, vocabulary
        self.scheduler = Scheduler(description.paging, description.convention)

    @staticmethod
    def of(signatures: Mapping[str, Signature], attachments: Mapping[str, bytes]) -> "Model":
        description = Description.from_attachments(attachments)
        description.warn_of_ignored()
        logits = signatures[description.convention.entry].outputs[0]
        return Model(description, cast(int, logits.shape[-1]))

    def example_arguments(self, count: int) -> list[np.ndarray]:
        """Returns a causal model's arguments for a prompt of seeded random tokens."""
        count = min(count, self.description.context)
        tokens = np.random.default_rng(0).integers(0, self._vocabulary, count)
        return self.description.prompt_arguments(tokens.tolist())

    @cached_property
    def codec(self) -> Codec:
        if self.description.tokenizer is None:
            raise UsageError(
                f"the program has no tokenizer, since {self.description.why_no_tokenizer}; save "
                "one beside the model and compile again, or work with token ids from Python"
            )
        return Codec(self.description)

    def language_token(self, code: object, role: str) -> int:
        """Returns the token of a translator's source or target language."""
        if not (languages := self.description.languages):
            raise UsageError(f"the model has no tokens for languages; leave out {role}")
        tokens = {name.lower(): token for name, token in languages.items()}
        if (token := tokens.get(str(code).strip().lower())) is None:
            raise UsageError(
                f"the model knows no {role} {code!r:.40}; it has {', '.join(languages)}"
            )
        return token

    def encode(
        self, prompt: Prompt, system: str | None, raw: bool, variables: Mapping[str, Any]
    ) -> tuple[list[int], bool]:
        """Returns the prompt's tokens, and whether they are a chat and not a text to continue."""
        if isinstance(prompt, str):
            self.description.check_characters(prompt)
        tokens, is_chat = self.tokenize(prompt, system, raw, variables)
        if len(tokens) > (limit := self.description.prompt_limit):
            raise UsageError(
                f"the prompt has {len(tokens)} tokens, and the program's context holds "
                f"{limit}; shorten it, or compile with a larger context"
            )
        return tokens, is_chat

    def tokenize(
        self, prompt: Prompt, system: str | None, raw: bool, variables: Mapping[str, Any]
    ) -> tuple[list[int], bool]:
        """Does the work of `encode`, but lets the tokens exceed the context."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise UsageError(
                f"expected a text, a list of messages or token ids, got {type(prompt).__name__}"
            )
        if not prompt:
            raise UsageError("the prompt is empty; give at least one token")
        tokens, is_chat = self._tokens(prompt, system, raw, variables)
        if not tokens:
            raise UsageError("the prompt is empty once it is tokenized; give at least one token")
        if outside := [token for token in tokens if not 0 <= token < self._vocabulary]:
            raise UsageError(
                f"the model's token ids are 0 to {self._vocabulary - 1}, "
                f"and the prompt has {outside[0]}"
            )
        return tokens, is_chat

    def _tokens(
        self, prompt: Any, system: str | None, raw: bool, variables: Mapping[str, Any]
    ) -> tuple[list[int], bool]:
        are_ids = all(isinstance(each, int | np.integer) for each in prompt)
        needs_template = system is not None or bool(variables)
        if needs_template and (raw or are_ids):
            what = "a variable" if system is None else "a system text"
            raise UsageError(f"{what} needs the chat template, which a raw prompt skips")
        if are_ids:
            return [int(each) for each in prompt], False
        if isinstance(prompt, str):
            if raw or (self.description.chat_template is None and not needs_template):
                return self.codec.encode(prompt), False
            prompt = [{"role": "user", "content": prompt}]
        elif not all(isinstance(each, Mapping) and "role" in each for each in prompt):
            raise UsageError(
                "expected a list of token ids, or of messages such as "
                f"{{'role': 'user', 'content': 'Hello'}}, got {prompt!r:.80}"
            )
        elif raw:
            raise UsageError("messages need the chat template, which raw skips; pass a text")
        opening = [] if system is None else [{"role": "system", "content": system}]
        return self.codec.encode_chat([*opening, *prompt], variables), True
