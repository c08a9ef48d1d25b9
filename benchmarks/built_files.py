"""The files that take long to build, kept from the building phase of a run to its timing phase."""

import fcntl
import hashlib
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import tilewright as tw

ROOT = Path(__file__).parent.parent


class Files:
    """Builds each file at its first use. Several processes may share the folder."""

    def __init__(self, folder: Path, peer_versions: Iterable[str] = ()) -> None:
        """Keeps apart what another compiler, or other versions of the peers, have built."""
        sources = sorted(Path(tw.__file__).parent.rglob("*.py"))
        self._ours = folder / f"ours-{_digest(each.read_bytes() for each in sources)}"
        self._theirs = folder / f"peers-{_digest(each.encode() for each in peer_versions)}"

    def remove_stale(self) -> None:
        for folder in self._ours.parent.glob("ours-*"):
            if folder != self._ours:
                shutil.rmtree(folder)

    def compiled(self, name: str, compile: Callable[[], tw.Program]) -> Path:
        return _made(self._ours / f"{_file_name(name)}.vmfb", lambda path: compile().save(path))

    def program(self, name: str, compile: Callable[[], tw.Program]) -> tw.Program:
        return tw.load(self.compiled(name, compile))

    def other(self, name: str, write: Callable[[Path], object]) -> Path:
        """Returns a file or a folder that does not depend on our compiler, such as a peer's."""
        return _made(self._theirs / _file_name(name), write)


def _made(path: Path, write: Callable[[Path], object]) -> Path:
    """Calls `write` unless the path exists. Files that it writes beside the path are kept too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with TemporaryDirectory(dir=path.parent) as drafts:
                write(Path(drafts, path.name))
                # The path itself comes last, so that it never exists without its companions.
                for each in sorted(Path(drafts).iterdir(), key=lambda x: x.name == path.name):
                    each.replace(path.with_name(each.name))
    return path


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]
