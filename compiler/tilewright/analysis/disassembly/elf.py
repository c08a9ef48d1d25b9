"""The functions in an embedded ELF library.

IREE's linker discards their symbols but keeps their debug information, which has the same facts.
"""

import io
import struct
from collections.abc import Collection
from dataclasses import dataclass

from elftools.construct import Container
from elftools.elf.elffile import ELFFile


@dataclass(frozen=True)
class Function:
    name: str
    address: int
    code: bytes


def functions(library: bytes) -> list[Function]:
    """Returns the library's functions in order of address."""
    elf = ELFFile(io.BytesIO(library))
    text = elf.get_section_by_name(".text")
    code, found = text.data(), {}
    for unit in elf.get_dwarf_info().iter_CUs():
        for entry in unit.iter_DIEs():
            fields = {name: field.value for name, field in entry.attributes.items()}
            if entry.tag == "DW_TAG_subprogram" and {"DW_AT_low_pc", "DW_AT_name"} <= fields.keys():
                address = fields["DW_AT_low_pc"]
                body = code[address - text["sh_addr"] :][: fields["DW_AT_high_pc"]]
                found[address] = Function(fields["DW_AT_name"].decode(), address, body)
    return [found[address] for address in sorted(found) if address >= text["sh_addr"]]


def exported(library: bytes, names: Collection[str]) -> dict[str, int]:
    """Returns the address of each of the library's kernels, given their names.

    The library's table of exports has an array of functions, and later one of names. They are read
    off the relocations, since the linker folds equal functions, and then drops their debug
    information.
    """
    elf = ELFFile(io.BytesIO(library))
    text, entries = elf.get_section_by_name(".text"), elf.get_section_by_name(".rela.dyn").data()
    targets = [target for _, _, target in sorted(struct.iter_unpack("<QQq", entries))]
    code = [
        at for at, target in enumerate(targets) if 0 <= target - text["sh_addr"] < text["sh_size"]
    ]
    # The first segment has the strings, and starts at the start of the file.
    starts = (each for each in targets[code[-1] :] if each < text["sh_offset"])
    strings = (library[x : library.find(0, x)].decode(errors="replace") for x in starts)
    listed = [each for each in strings if each in names][: len(code)]
    return {name: targets[at] for name, at in zip(listed, code, strict=True)}


def named_functions(library: bytes) -> list[Function]:
    """Returns our functions in a library that has kept its symbols, in order of address."""
    elf = ELFFile(io.BytesIO(library))
    text, symbols = (elf.get_section_by_name(name) for name in (".text", ".symtab"))
    code, own = text.data(), [x for x in symbols.iter_symbols() if x.name.startswith("tw.")]
    return [
        Function(x.name[3:], x["st_value"], code[x["st_value"] - text["sh_addr"] :][: x["st_size"]])
        for x in sorted(own, key=lambda each: each["st_value"])
        if x["st_info"]["type"] == "STT_FUNC"
    ]


def with_symbols(library: bytes) -> bytes:
    """Returns the library with a symbol for each function, so that other tools show the names."""
    elf = ELFFile(io.BytesIO(library))
    symbols, strings = (elf.get_section_by_name(name) for name in (".symtab", ".strtab"))
    table, names = bytearray(symbols.data()), bytearray(strings.data())
    for function in functions(library):
        table += elf.structs.Elf_Sym.build(
            Container(
                st_name=len(names),
                st_info=Container(bind="STB_GLOBAL", type="STT_FUNC"),
                st_other=Container(local=0, visibility="STV_DEFAULT"),
                st_shndx=elf.get_section_index(".text"),
                st_value=function.address,
                st_size=len(function.code),
            )
        )
        names += function.name.encode() + b"\0"
    # The longer sections go at the end of the file, and their headers point there.
    output = bytearray(library)
    for section, contents in ((symbols, table), (strings, names)):
        output += bytes(-len(output) % 8)
        section.header.sh_offset, section.header.sh_size = len(output), len(contents)
        at = elf["e_shoff"] + elf.get_section_index(section.name) * elf["e_shentsize"]
        output[at : at + elf["e_shentsize"]] = elf.structs.Elf_Shdr.build(section.header)
        output += contents
    return bytes(output)
