"""The .vmfb file: an IREE module that is also a zip archive, with our manifest as a member."""

import errno
import json
import mmap
import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple, cast

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.manifest import Manifest
from tilewright_runtime.format.signature import MALFORMED
from tilewright_runtime.format.upgrade import upgrade
from tilewright_runtime.format.variants import choose_variant
from tilewright_runtime.system.checksums import crc32
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.files import replacing

_MANIFEST, _LISTING, _ATTACHED = "manifest.json", "listing.txt", "attached/"
_HOST_PROGRAM, _LIBRARY = "module.fb", "native/library."
_CODE_SUFFIX, _GPU_CODE_SUFFIX, _WEIGHTS_SUFFIX = ".so", ".fb", ".bin"
_HEADER = struct.Struct("<26xHH")


class Native(NamedTuple):
    """The ELF files through which a program runs without IREE."""

    host: bytes
    library: bytes


def host_member(cpu: str) -> str:
    return f"native/host.{cpu}.elf"


def cuda_host_member(architecture: str) -> str:
    return f"native/host.cuda.{architecture}.elf"


def library_member(architecture: str) -> str:
    return f"{_LIBRARY}{architecture}.elf"


def is_gpu_executable(member: str) -> bool:
    return member.endswith(_GPU_CODE_SUFFIX) and member != _HOST_PROGRAM


def add_manifest(
    path: Path,
    manifest: Manifest,
    attachments: Mapping[str, bytes] | None = None,
    listing: str | None = None,
    native: Mapping[str, bytes] | None = None,
) -> None:
    """Turns the module that IREE wrote at `path` into a Tilewright program."""
    with zipfile.ZipFile(path, "a") as archive:
        # A bare ZipInfo has a fixed date, so equal programs give equal files.
        for name, contents in sorted((attachments or {}).items()):
            archive.writestr(zipfile.ZipInfo(_ATTACHED + name), contents, zipfile.ZIP_DEFLATED)
        for name, contents in (native or {}).items():
            archive.writestr(zipfile.ZipInfo(name), contents)
        if listing is not None:
            archive.writestr(zipfile.ZipInfo(_LISTING), listing, zipfile.ZIP_DEFLATED)
        text = replace(manifest, members=_members(archive)).to_json()
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)


class Artifact:
    """A mapped program file that has passed its checksums.

    The weights are checked too, unless `check_weights` is False. Of several CPUs, `manifest` and
    `libraries` are those of `target`, or else of the best for this machine.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        check_weights: bool | None = None,
        target: str | None = None,
    ) -> None:
        self._forced = target
        with _loading(path), open(path, "rb") as file:
            self._read(file, check_weights is not False)

    @staticmethod
    def for_each_target(path: str | os.PathLike[str]) -> list["Artifact"]:
        """Opens the file once for each of its CPUs, without checking the weights."""
        first = Artifact(path, False)
        return [Artifact(path, False, x.target.cpu) for x in first.manifest.variants] or [first]

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as draft:
            draft.write_bytes(self.contents)

    def gpu_executables(self) -> list[bytes]:
        names = [str(name) for name, *_ in self.manifest.members]
        return list(map(self._member, filter(is_gpu_executable, names)))

    def listing(self) -> str:
        """Returns the text of the GPU code, which a file for HIP or Vulkan carries."""
        return self._member(_LISTING).decode()

    def _member(self, name: str) -> bytes:
        try:
            with zipfile.ZipFile(cast(IO[bytes], _Seekable(self.contents))) as archive:
                return archive.read(name)
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise LoadError(f"the program's {name} is damaged ({error})") from error

    def __getstate__(self) -> tuple[bytes, str | None]:
        return bytes(self.contents), self._forced

    def __setstate__(self, state: tuple[bytes, str | None]) -> None:
        contents, self._forced = state
        with _loading("a pickled program"), tempfile.TemporaryFile() as file:
            file.write(contents)
            file.flush()
            self._read(file, check_weights=True)

    def _read(self, file: IO[bytes], check_weights: bool) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                self.contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.manifest, self.attachments = _describe(archive)
                _verify(archive, self.contents, self.manifest, check_weights)
                names = [name for name in archive.namelist() if name.endswith(_CODE_SUFFIX)]
                if variant := choose_variant(self.manifest, self._forced):
                    self.manifest = self.manifest.of_variant(variant)
                    names = [x for x in names if variant.library == archive.getinfo(x).CRC]
                self.libraries = {name: archive.read(name) for name in names}
                self.native = _native(archive, self.manifest)
                own = cuda_host_member(host_architecture())
                self.cuda_host = archive.read(own) if own in archive.namelist() else None
                """This machine's host code, for a program that is all on a CUDA device."""
        except LoadError:
            raise
        except Exception as error:  # zipfile raises almost anything on a damaged header
            if cause := _fault_of_the_system(error):
                raise cause from None
            raise LoadError(f"it is damaged, or not a Tilewright program ({error})") from error


def _describe(archive: zipfile.ZipFile) -> tuple[Manifest, dict[str, bytes]]:
    """Reads the manifest and the attachments, and returns them in the current format."""
    if _MANIFEST not in (names := archive.namelist()):
        raise LoadError("it has no manifest: it is damaged, or not a Tilewright program")
    attached = {x[len(_ATTACHED) :]: archive.read(x) for x in names if x.startswith(_ATTACHED)}
    libraries = (archive.read(name) for name in names if name.startswith(_LIBRARY))
    text = archive.read(_MANIFEST)
    try:
        upgrade(fields := json.loads(text), attached, libraries)
        return Manifest.from_json(fields), attached
    except MALFORMED as error:
        raise LoadError(f"its manifest is malformed ({error!r:.300})") from error


@contextmanager
def _loading(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot load {what}: {error.strerror or error}") from error
    except MemoryError as error:
        raise LoadError(f"cannot load {what}: {os.strerror(errno.ENOMEM)}") from error
    except LoadError as error:
        raise LoadError(f"cannot load {what}: {error}") from error


def _fault_of_the_system(error: BaseException) -> BaseException | None:
    """Finds the cause of an error that says nothing about the file, such as a lack of descriptors.

    `zipfile` wraps some of those in its own errors. A damaged offset makes a seek invalid.
    """
    for each in (error, error.__context__):
        is_refusal = isinstance(each, OSError) and each.errno not in (None, errno.EINVAL)
        if is_refusal or isinstance(each, MemoryError):
            return each
    return None


class _Seekable:
    """A mapping, with the one method of a file that it lacks before Python 3.13."""

    def __init__(self, contents: mmap.mmap) -> None:
        self.read, self.seek, self.tell = contents.read, contents.seek, contents.tell

    def seekable(self) -> bool:
        return True


def _members(archive: zipfile.ZipFile) -> list[list[str | int]]:
    """Lists the members with their offsets, since IREE would misread one that has moved."""
    return [
        [each.filename, each.header_offset, each.compress_size, each.CRC]
        for each in archive.infolist()
        if each.filename != _MANIFEST
    ]


def member_offset(contents: mmap.mmap | bytes, member: zipfile.ZipInfo) -> int:
    """Returns the offset of a member's data, which follows its header, name and padding."""
    start = member.header_offset
    return start + _HEADER.size + sum(_HEADER.unpack_from(contents, start))


def _native(archive: zipfile.ZipFile, manifest: Manifest) -> Native | None:
    target = manifest.target
    if target is None or host_member(target.cpu) not in archive.namelist():
        return None
    return Native(
        *map(archive.read, (host_member(target.cpu), library_member(target.architecture)))
    )


def _verify(
    archive: zipfile.ZipFile, contents: mmap.mmap, manifest: Manifest, check_weights: bool
) -> None:
    """Checks the archive's layout and checksums. A compressed member is checked when it is read."""
    if _members(archive) != manifest.members:
        raise LoadError("it is damaged: its members are not those that its manifest lists")
    spans = [*manifest.constants, *((each.module, 1) for each in manifest.cuda_kernels)]
    if any(not 0 <= start <= start + size <= len(contents) for start, size in spans):
        raise LoadError("it is damaged: a constant lies outside it")
    for each in archive.infolist():
        archive.open(each).close()  # compares its own header with the archive's directory
        is_weights = each.filename.endswith(_WEIGHTS_SUFFIX)
        if check_weights if is_weights else each.compress_type == zipfile.ZIP_STORED:
            start = member_offset(contents, each)
            if crc32(memoryview(contents)[start : start + each.file_size]) != each.CRC:
                raise LoadError(f"it is damaged: {each.filename} fails its CRC-32")
