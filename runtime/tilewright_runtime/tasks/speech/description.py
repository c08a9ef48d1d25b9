"""What a speech recognizer's program carries besides a language model's description."""

from dataclasses import dataclass, field

SPEECH = "speech.json"

SPECTROGRAM = "spectrogram"
"""The entry point that turns samples into the logarithms of each frame's mel bands."""


@dataclass(frozen=True)
class Spectrogram:
    rate: int
    """The number of samples in a second."""
    size: int
    """The samples of one frame."""
    hop: int
    frames: int
    """The number of frames that the encoder takes at a time."""
    bands: int


@dataclass(frozen=True)
class Thresholds:
    """The limits past which a window's text is distrusted. The defaults are Whisper's own."""

    compression_ratio: float = 2.4
    """The factor by which zlib must shrink a text for it to count as a repetition."""
    logprob: float = -1.0
    """The lowest mean log-probability of a token in a text that the model is sure of."""
    no_speech: float = 0.6
    """The probability of "no speech" above which an unsure text is dropped."""


@dataclass(frozen=True)
class Speech:
    spectrogram: Spectrogram
    no_timestamps: int
    """The token that turns timestamps off. All later tokens are timestamps."""
    frames_per_timestamp: int
    latest_start: int | None = None
    """The highest timestamp that may begin a window."""
    languages: dict[str, int] = field(default_factory=dict)
    """The token of each language's code. A model that knows only English has none."""
    language_names: dict[str, str] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    language: str | None = None
    """The code of the language that the checkpoint states, which is then not detected."""
    task: str = "transcribe"
    has_timestamps: bool = False
    """Whether the checkpoint asks for timestamps in short recordings too."""
    thresholds: Thresholds = field(default_factory=Thresholds)
