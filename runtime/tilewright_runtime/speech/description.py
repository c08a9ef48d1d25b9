"""What a speech recognizer's program carries besides a language model's description."""

from dataclasses import dataclass, field

SPECTROGRAM = "spectrogram"
"""The entry point that turns samples into the logarithms of each frame's mel bands."""


@dataclass(frozen=True)
class Spectrogram:
    rate: int
    """Samples in a second."""
    size: int
    """The samples of one frame."""
    hop: int
    frames: int
    """That the encoder takes at a time."""
    bands: int


@dataclass(frozen=True)
class Speech:
    spectrogram: Spectrogram
    no_timestamps: int
    """The token that turns them off. All later tokens are timestamps."""
    frames_per_timestamp: int
    latest_start: int | None = None
    """The highest timestamp that may begin a window."""
    languages: dict[str, int] = field(default_factory=dict)
    """Their tokens, by code. A model that knows only English has none."""
    language_names: dict[str, str] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
