"""Reading the kernels' library, as IREE links it."""

import zipfile

import torch

import tilewright as tw
from tilewright.analysis.disassembly import elf


def test_only_the_table_of_names_names_the_kernels(tmp_path):
    """A function's address is no offset in the file, where debug information may have any name."""
    program = tw.compile(lambda x: (x.exp().sum(0), x.sum(1)), (torch.ones(40, 24),))
    program.save(tmp_path / "a.vmfb")
    with zipfile.ZipFile(tmp_path / "a.vmfb") as archive:
        (library,) = (archive.read(x) for x in archive.namelist() if x.endswith(".so"))
    found = elf.exported(library, names := [each.name for each in program.manifest.dispatches])
    assert sorted(found) == sorted(names)
    *_, last = found
    decoy = library.ljust(found[last], b"\0")
    decoy = decoy[: found[last]] + f"{last}\0".encode() + decoy[found[last] + len(last) + 1 :]
    assert elf.exported(decoy, names) == found
