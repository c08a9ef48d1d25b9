"""What a section has measured, as it is saved between runs."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

OURS = "Tilewright"


@dataclass(frozen=True)
class Row:
    title: str
    seconds: dict[str, float]
    """The time of one call, for Tilewright and for each peer at its best set-up."""
    details: dict[str, str] = field(default_factory=dict)
    """Further cells, by the titles of their columns."""
    tokens: int = 0
    """The tokens that one call handles, in a table of tokens per second."""
    notes: list[str] = field(default_factory=list)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.seconds if name != OURS]

    @property
    def speed(self) -> float:
        """Our speed over that of the fastest peer. The row must have one."""
        return min(self.seconds[name] for name in self.peers) / self.seconds[OURS]


@dataclass
class Result:
    machine: str
    date: str
    commits: list[str]
    """The commits at which its cases were measured. A resumed run can add one."""
    versions: dict[str, str]
    cases: list[str] = field(default_factory=list)
    """The names of all the section's cases, whether or not they have been measured."""
    measured: dict[str, list[Row]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [row for case in self.cases for row in self.measured.get(case, [])]

    @property
    def missing(self) -> list[str]:
        return [case for case in self.cases if case not in self.measured]

    @property
    def is_complete(self) -> bool:
        return bool(self.cases) and not self.missing

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "Result":
        return msgspec.json.decode(path.read_bytes(), type=Result)
