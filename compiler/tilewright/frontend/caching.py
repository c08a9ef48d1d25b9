"""The options that shape the cache of an `hf:` source."""

from dataclasses import asdict, dataclass

from tilewright_runtime import UsageError

CACHE_TYPES = ("f32", "f16", "int8")
MAX_STREAMS = 256


@dataclass(frozen=True)
class Caching:
    """The options as `tw.compile` describes them. None leaves one to its default."""

    context: int | None = None
    streams: int | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        streams = 1 if self.streams is None else self.streams
        if type(streams) is not int or not 1 <= streams <= MAX_STREAMS:
            raise UsageError(f"streams must be from 1 to {MAX_STREAMS}, got {streams!r}")
        if self.cache not in (None, *CACHE_TYPES):
            raise UsageError(f"cache must be one of {', '.join(CACHE_TYPES)}, got {self.cache!r}")

    @property
    def given(self) -> list[str]:
        return [name for name, value in asdict(self).items() if value is not None]

    def require_defaults(self, prefix: str = "") -> None:
        """Refuses any option, for a source other than `hf:`. The prefix turns names into flags."""
        for name in self.given:
            raise UsageError(
                f"{prefix}{name} sizes the cache of an hf: source; leave it out for other models"
            )

    def context_alone(self, name: str) -> int | None:
        """Returns the context, and refuses the other options, for a checkpoint with no cache."""
        for option in (each for each in self.given if each != "context"):
            raise UsageError(f"{option} needs a model that decodes text, and {name} is none")
        return self.context
