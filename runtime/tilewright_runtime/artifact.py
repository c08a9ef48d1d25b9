"""The .vmfb file: an IREE module that is also a zip archive, with our manifest as a member."""

import mmap
import os
import zipfile
from pathlib import Path

from tilewright_runtime.errors import LoadError
from tilewright_runtime.files import replacing
from tilewright_runtime.manifest import Manifest

_MANIFEST = "manifest.json"
_MODULE = "module.fb"
_CODE_SUFFIX = ".so"
_READ_BYTES = 1 << 20


def add_manifest(path: Path, manifest: Manifest) -> None:
    """Turns the module that IREE wrote at `path` into a Tilewright program."""
    with zipfile.ZipFile(path, "a") as archive:
        # A bare ZipInfo has a fixed date, so equal programs give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest.to_json())


class Artifact:
    """A mapped program file whose code and manifest have passed their checksums."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
                if _MANIFEST not in archive.namelist():
                    raise LoadError("it has no manifest, so Tilewright did not compile it")
                self.manifest = Manifest.from_json(archive.read(_MANIFEST))
                # zipfile compares a member with its CRC-32 when it reads the last byte.
                with archive.open(_MODULE) as module:
                    while module.read(_READ_BYTES):
                        pass
                self.libraries = {
                    name: archive.read(name)
                    for name in archive.namelist()
                    if name.endswith(_CODE_SUFFIX)
                }
                self.contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise LoadError(f"cannot load {path}: {error.strerror or error}") from error
        except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError) as error:
            raise LoadError(
                f"cannot load {path}: it is damaged, or not a Tilewright program ({error})"
            ) from error
        except LoadError as error:
            raise LoadError(f"cannot load {path}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as draft:
            draft.write_bytes(self.contents)
