"""Turns results into Markdown, and writes it between the markers of the page and of the README."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from harness import figure
from results import Result, Row
from sections import SECTIONS, Section

PAGE, README = "docs/benchmarks.md", "README.md"

_NOT_MEASURED = "Not measured."
_PER_SECOND = {"µs": 1e6, "ms": 1e3, "s": 1}
_UNFOLDED_ROWS = 10

Results = Mapping[str, Result]
"""Results by the names of their sections."""


class MixedResults(Exception):
    """The results do not belong on one page."""


def write(root: Path, results: Results) -> None:
    """Replaces every generated block. A section without a result is marked as not measured."""
    if len(machines := {each.machine for each in results.values()}) > 1:
        raise MixedResults(f"the results come from several machines: {'; '.join(sorted(machines))}")
    tables = {name: table(section, results.get(name)) for name, section in SECTIONS.items()}
    in_readme = [each for each in SECTIONS.values() if each.is_in_readme]
    blocks = {
        PAGE: {
            "machine": _machine(results, with_versions=True),
            "summary": _summary(results, SECTIONS.values(), ""),
            **tables,
        },
        README: {"machine": _machine(results), "summary": _summary(results, in_readme, PAGE)},
    }
    texts = {name: _filled(root / name, each) for name, each in blocks.items()}
    for name, text in texts.items():
        (root / name).write_text(text)


def table(section: Section, result: Result | None) -> str:
    """Returns a section's table, followed by its notes and by the cases that it lacks."""
    if result is None or not result.cases:
        return _NOT_MEASURED
    rows, folded = result.rows, list[Row]()
    if section.is_ranked:
        rows.sort(key=lambda row: row.speed)
        rows, folded = rows[:_UNFOLDED_ROWS], rows[_UNFOLDED_ROWS:]
    parts = [_rows_table(section, rows)] if rows else []
    if folded:
        opening = f"<details><summary>The other {len(folded)} rows</summary>"
        parts += [opening, _rows_table(section, folded), "</details>"]
    notes = [note for row in result.rows for note in row.notes]
    notes += [f"`{x}` failed: {reason}" for x, reason in result.failures.items()]
    if skipped := len(set(result.missing) - set(result.failures)):
        notes.append(f"Not measured: {skipped} of the {len(result.cases)} cases.")
    if notes:
        parts.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(parts)


def generated_blocks(text: str) -> dict[str, str]:
    return dict(re.findall(r"<!-- begin (\w+) -->\s*(.*?)\s*<!-- end \1 -->", text, re.DOTALL))


def _filled(path: Path, blocks: Mapping[str, str]) -> str:
    text = path.read_text()
    for name, block in blocks.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        before, _, rest = text.partition(begin)
        if end not in rest:
            raise ValueError(f"{path} needs the lines {begin} and {end}")
        text = f"{before}{begin}\n\n{block}\n\n{end}{rest.partition(end)[2]}"
    return text


def _machine(results: Results, with_versions: bool = False) -> str:
    if not results:
        return _NOT_MEASURED
    found = list(results.values())
    dates = _listed(each.date for each in found)
    commits = _listed(f"commit {x}" for each in found for x in each.commits)
    line = f"Measured on {found[0].machine}, on {dates}, at {commits}."
    versions = _listed(f"{name} {x}" for each in found for name, x in each.versions.items())
    return f"{line}\nThe software is {versions}." if with_versions else line


def _summary(results: Results, shown: Iterable[Section], page: str) -> str:
    """Returns a line for each section that is shown, and names the weakest row of any section."""
    raced = {name: [x for x in each.rows if x.peers] for name, each in results.items()}
    everything = [(row, SECTIONS[name]) for name, rows in raced.items() for row in rows]
    if not everything:
        return _NOT_MEASURED

    def link(section: Section) -> str:
        return f"[{section.heading}]({page}#{section.heading.lower().replace(' ', '-')})"

    lines = []
    for section in shown:
        if rows := raced.get(section.name):
            peers = ", ".join(dict.fromkeys(name for row in rows for name in row.peers))
            mean = statistics.geometric_mean(row.speed for row in rows)
            weakest = min(rows, key=lambda row: row.speed)
            lines.append(
                [link(section), peers, f"{mean:.2f}", f"{weakest.speed:.2f}", weakest.title]
            )
    titles = ["our speed over the fastest peer", "peers", "geometric mean", "weakest", "which is"]
    weakest, where = min(everything, key=lambda pair: pair[0].speed)
    behind = sum(row.speed < 1 for row, _ in everything)
    return (
        f"{_markdown(titles, lines)}\n\n"
        f"A peer is faster in {behind} of all {len(everything)} races. The weakest of all is "
        f"{weakest.speed:.2f}, for {weakest.title} in {link(where)}."
    )


def _rows_table(section: Section, rows: Sequence[Row]) -> str:
    engines = list(dict.fromkeys(name for row in rows for name in row.seconds))
    details = list(dict.fromkeys(name for row in rows for name in row.details))
    speed = ["our speed"] if any(row.peers for row in rows) else []

    def cells(row: Row) -> list[str]:
        known = {name: _amount(section, row, x) for name, x in row.seconds.items()} | row.details
        if row.peers:
            known["our speed"] = f"{row.speed:.2f}"
        return [row.title, *(known.get(name, "") for name in (*engines, *speed, *details))]

    return _markdown([section.unit, *engines, *speed, *details], map(cells, rows))


def _amount(section: Section, row: Row, seconds: float) -> str:
    if section.unit == "tokens/s":
        return figure(row.tokens / seconds)
    return figure(seconds * _PER_SECOND[section.unit])


def _markdown(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(x)} |" for x in (titles, ["---"] * len(titles), *lines))


def _listed(words: Iterable[str]) -> str:
    *others, last = sorted(set(words))
    return f"{', '.join(others)} and {last}" if others else last
