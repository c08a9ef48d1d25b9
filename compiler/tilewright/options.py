"""What the user asks of one compilation."""

from dataclasses import dataclass
from pathlib import Path

from tilewright_runtime import UsageError

PRECISIONS = ("exact", "bf16")


@dataclass(frozen=True)
class Options:
    target: str | None = None
    """A name from the target table or `host`. None is the IR's own target, or else `host`."""
    print_after_all: bool = False
    print_after: tuple[str, ...] = ()
    """Passes, ours or IREE's, after which the IR goes to standard error."""
    dump_dir: Path | None = None
    timeout: float | None = None
    """Seconds that one run of IREE may take. None scales with the size of the model."""
    precision: str = PRECISIONS[0]

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            choices = " or ".join(map(repr, PRECISIONS))
            raise UsageError(f"precision={self.precision!r} is not supported; choose {choices}")
