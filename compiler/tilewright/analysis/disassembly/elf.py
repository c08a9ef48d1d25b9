"""The functions in an embedded ELF library.

IREE's linker discards their symbols but keeps their debug information, which has the same facts.
"""

import io
from dataclasses import dataclass

from elftools.construct import Container
from elftools.elf.elffile import ELFFile


@dataclass(frozen=True)
class Function:
    name: str
    address: int
    code: bytes


def functions(library: bytes) -> list[Function]:
    """In order of address."""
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


def with_symbols(library: bytes) -> bytes:
    """The same library with a symbol for each function, so that other tools show the names."""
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
