"""The table of the sections of docs/benchmarks.md.

Each section has a module of its name in this package, which defines two things:

- `CASES`, the names of what it measures, of which the first is the cheapest;
- `contests(case, files)`, which builds the engines of one case and yields a `Contest` for each row.

`contests` runs twice: first on a busy machine, only to fill `files`, and then to be timed. So it
keeps whatever is costly to build in `files`, and leaves reference answers to `Contest.error`.
"""

from dataclasses import dataclass
from typing import Literal

from harness import PAUSE_SECONDS

Unit = Literal["µs", "ms", "s", "tokens/s"]

EXTRAS = {
    "peers": ("onnx", "onnxscript", "onnxruntime", "openvino", "nncf", "scikit-image"),
    "task-peers": ("ctranslate2", "faster-whisper"),
    "llama": ("gguf", "llama-cpp-python", "psutil"),
}
"""The packages that each of the project's extras installs for the benchmarks."""

# The threads of eager PyTorch and of Inductor sleep after this long, and so do ours.
_SHORT_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Section:
    name: str
    heading: str
    """The heading on the page under which its table stands."""
    unit: Unit
    rounds: int
    """The number of bursts that each engine gets."""
    extras: tuple[str, ...] = ("peers",)
    commands: tuple[str, ...] = ()
    """The programs that it needs on the PATH."""
    pause: float = PAUSE_SECONDS
    is_ranked: bool = False
    """Whether the table starts with the weakest rows, and folds the others away."""
    is_in_readme: bool = False


_ALL = (
    Section(
        "programs",
        "Programs of many kinds",
        "µs",
        rounds=3,
        extras=(),
        commands=("g++",),
        pause=_SHORT_PAUSE_SECONDS,
        is_ranked=True,
        is_in_readme=True,
    ),
    Section(
        "networks",
        "Networks of many kinds",
        "ms",
        rounds=4,
        pause=_SHORT_PAUSE_SECONDS,
        is_ranked=True,
    ),
    Section("models", "Whole models", "ms", rounds=8, commands=("g++",), is_in_readme=True),
    Section("low_precision", "int8 and bf16", "ms", rounds=8, is_in_readme=True),
    Section(
        "language_models",
        "Language models",
        "tokens/s",
        rounds=4,
        extras=("llama",),
        commands=("cc",),
        is_in_readme=True,
    ),
    Section("streams", "Streams and long contexts", "tokens/s", rounds=3, extras=("llama",)),
    Section(
        "tasks",
        "Whole tasks",
        "ms",
        rounds=2,
        extras=("peers", "task-peers"),
        commands=("espeak-ng",),
        is_in_readme=True,
    ),
    Section("feed_forward", "The feed-forward matmul", "ms", rounds=8, commands=("cc",)),
    Section("matmuls", "Matmuls of other shapes", "ms", rounds=6, is_ranked=True),
    Section("small_calls", "Small calls", "µs", rounds=4),
    Section("operators", "Single operators", "µs", rounds=3),
    Section("compile_time", "Compile time", "s", rounds=1, extras=("llama",)),
)
SECTIONS = {each.name: each for each in _ALL}
