"""A folder of compiled programs, each named by the key of everything that went into it.

No lock is needed. An entry appears by a rename, and a loaded one stays mapped if it is deleted.
"""

import contextlib
import grp
import os
import re
import stat
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from tilewright_runtime import Error, LoadError, Program, UsageError
from tilewright_runtime.format.artifact import Artifact

FOLDER_VARIABLE, SIZE_VARIABLE = "TILEWRIGHT_CACHE_DIR", "TILEWRIGHT_CACHE_MB"
OFF = "off"

_DEFAULT_MEGABYTES = 4096
# The folder may hold other files too, and only these are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{64}\.vmfb")
_TEMPORARY = re.compile(r"\.tilewright-[0-9a-f]+\.tmp")
# A temporary file that has not grown for this long belongs to a process that was killed.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    @staticmethod
    def from_environment() -> "Cache | None":
        """Returns the configured cache, or None if it is off or has no usable folder."""
        named = os.environ.get(FOLDER_VARIABLE, "")
        if named.lower() == OFF:
            return None
        megabytes = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise UsageError(f"{SIZE_VARIABLE} must be a whole number, got {megabytes!r}")
        folder = Path(os.path.expanduser(named)) if named else _default_folder()
        if not (folder and int(megabytes)):
            return None
        if os.path.exists(folder) and not _is_private(folder):
            reason = "it is not yours or others may write to it"
            warnings.warn(f"the cache {folder} is not used, since {reason}", stacklevel=1)
            return None
        return Cache(folder, int(megabytes) << 20)

    def load(self, key: str, threads: int | None = None) -> Program | None:
        """Loads an entry. Returns None if it is missing, damaged, or writable by another user."""
        if not (_is_private(self.folder) and _is_private(self._path(key))):
            return None
        try:
            artifact = Artifact(self._path(key), check_weights=True)
        except LoadError:
            return None
        self._mark_used(key)
        return Program(artifact, threads)

    def store(self, key: str, program: Program) -> None:
        """Saves an entry. A failure is ignored, since it only makes the next process compile."""
        with contextlib.suppress(OSError, Error):
            # Entries hold native code and the model's weights.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(self.folder):
                program.save(self._path(key))
                self._path(key).chmod(0o600)
                self._mark_used(key)
                self._evict()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.vmfb"

    def _mark_used(self, key: str) -> None:
        """Records a use in the modification time, since most mounts keep no access times."""
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(self._path(key), ns=(now, now))

    def _evict(self) -> None:
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):  # another process is evicting too
                status = path.stat()
                if _TEMPORARY.fullmatch(path.name):
                    if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        path.unlink()
                elif _ENTRY.fullmatch(path.name):
                    if status.st_size > self.limit_bytes:  # it would push out all the others
                        path.unlink()
                    else:
                        entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit_bytes:
                path.unlink(missing_ok=True)


def _is_private(path: Path) -> bool:
    """Tells whether only this user can write to the path, as they must, since entries are code."""
    # Write access for the user's own single-member group, which most systems create, is allowed.
    try:
        status = path.stat()
        group = grp.getgrgid(status.st_gid) if status.st_mode & stat.S_IWGRP else None
        is_shared = group and (group.gr_name != path.owner() or group.gr_mem)
    except (OSError, KeyError):
        return False
    return status.st_uid == os.geteuid() and not (is_shared or status.st_mode & stat.S_IWOTH)


def _default_folder() -> Path | None:
    """Returns `$XDG_CACHE_HOME/tilewright` or `~/.cache/tilewright`, or None without either."""
    # XDG says to ignore a relative path, and `~` stays unexpanded for a user without a home.
    bases = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
    return next((Path(base, "tilewright") for base in bases if os.path.isabs(base)), None)
