"""Decodes machine code: x86-64 with iced, which knows all of AVX-512, and Arm with Capstone."""

from collections.abc import Iterator
from dataclasses import dataclass

import capstone
import iced_x86 as iced

from tilewright.analysis.disassembly.elf import Function

SYNTAXES = ("att", "intel")


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str
    jumps_to: int | None = None


def decode(function: Function, architecture: str, syntax: str = "att") -> list[Instruction]:
    """Decodes a function's instructions. `syntax` matters only for x86."""
    return list(_arm(function) if architecture == "aarch64" else _x86(function, syntax))


def listing(function: Function, architecture: str, syntax: str = "att") -> str:
    """Formats a function as `objdump -d --no-show-raw-insn` does."""
    lines = [f"{function.address:016x} <{function.name}>:"]
    lines += [f"{each.address:8x}:\t{each.text}" for each in decode(function, architecture, syntax)]
    return "\n".join(lines)


def assembly(function: Function, architecture: str) -> str:
    """Formats a function as a compiler's .s file does, with labels in place of addresses."""
    instructions = decode(function, architecture)
    targets = {each.jumps_to for each in instructions} & {each.address for each in instructions}
    lines = [f"{function.name}:"]
    for each in instructions:
        if each.address in targets:
            lines.append(f".L{each.address:x}:")
        if each.jumps_to in targets:
            lines.append(f"\t{each.text.rpartition(' ')[0]} .L{each.jumps_to:x}")
        else:
            lines.append(f"\t{each.text}")
    return "\n".join(lines)


def _x86(function: Function, syntax: str) -> Iterator[Instruction]:
    intel = syntax == "intel"
    formatter = iced.Formatter(iced.FormatterSyntax.INTEL if intel else iced.FormatterSyntax.GAS)
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    formatter.branch_leading_zeros = formatter.show_branch_size = False
    formatter.rip_relative_addresses = True
    if intel:
        formatter.memory_size_options = iced.MemorySizeOptions.ALWAYS
    for each in iced.Decoder(64, function.code, ip=function.address):
        is_jump = each.is_jcc_short_or_near or each.is_jmp_short_or_near
        yield Instruction(
            each.ip, formatter.format(each), each.near_branch_target if is_jump else None
        )


def _arm(function: Function) -> Iterator[Instruction]:
    decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    decoder.skipdata = True
    for address, _, mnemonic, operands in decoder.disasm_lite(function.code, function.address):
        is_jump = mnemonic.partition(".")[0] in ("b", "cbz", "cbnz", "tbz", "tbnz")
        target = int(operands.rpartition("#")[2], 0) if is_jump else None
        yield Instruction(address, f"{mnemonic} {operands}".strip(), target)
