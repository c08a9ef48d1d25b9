"""Shows that a change leaves the generated code as it is, or where it does not.

It compiles a corpus of models with this checkout and with a commit, and compares the assembly.
Where that differs, it compares the instructions of the inner loops, whatever their registers.
The listings stay in build/corpus, and those of a commit are made only once.
"""

import argparse
import contextlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

import tilewright as tw
import zoo
from tilewright_tools.main import main as command_line

_ROOT = Path(__file__).parent.parent
_TARGETS = ["x86-64-v3", "znver4", "neoverse-v2", "vulkan:ampere"]
_ANY = torch.export.Dim.DYNAMIC
_SAME = "the same code"
_INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(\S+) ?(.*)", re.MULTILINE)
_JUMP = re.compile(r"j\w+|b(\.\w+)?|[ct]bn?z|ret")
_MULTIPLY = re.compile(r"vfmadd|vp?dp|vpmadd|fmla|[sb]f?dot")


def _mmt(target: str, is_constant: bool = False) -> tw.Program:
    sample = runpy.run_path(str(_ROOT / "samples/mmt.py"))
    x, weights, rows = torch.empty(4, 128, 3200), torch.empty(8640, 3200).half(), {0: _ANY, 1: _ANY}
    if is_constant:
        return tw.compile(sample["ConstantMmt"](), (x,), None, (rows,), target)
    return tw.compile(sample["mmt"], (x, weights), None, (rows, None), target)


def _model(name: str, target: str, precision: str = "exact") -> tw.Program:
    model = zoo.load(name)
    return tw.compile(model.module, model.inputs.args, model.inputs.kwargs, None, target, precision)


def _smollm2(weights: str | None, target: str, **caching: Any) -> tw.Program:
    """Compiles one layer of random weights. Further layers would share its kernels."""
    config = hf.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config.num_hidden_layers, config.vocab_size = 1, 4096
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(
            model := Path(folder, "smollm2")
        )
        return tw.compile(f"hf:{model}", target=target, weights=weights, **caching)


class _Small(nn.Module):
    """A stem, a pooling, a residual block with a depthwise convolution, and an MLP over pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Conv2d(32, 32, 1))
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 48))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image)
        return self.mlp((x + self.block(x)).flatten(2).mT)


def _small() -> tuple[nn.Module, list[tuple[torch.Tensor]]]:
    torch.manual_seed(0)
    return _Small().eval().requires_grad_(False), [(x,) for x in torch.randn(4, 1, 3, 96, 96)]


def _int8(target: str, is_calibrated: bool = False) -> tw.Program:
    model, examples = _small()
    calibration = examples if is_calibrated else None
    return tw.compile(model, examples[0], target=target, precision="int8", calibration=calibration)


def _pt2e(target: str) -> tw.Program:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    model, (example, *_) = _small()
    config = x86.get_default_x86_inductor_quantization_config()
    exported = torch.export.export(model, example).module()
    prepared = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    prepared(*example)
    return tw.compile(convert_pt2e(prepared), example, target=target)


_CASES: dict[str, Callable[[str], tw.Program]] = {
    "mmt": _mmt,
    "constant-mmt": partial(_mmt, is_constant=True),
    **{name: partial(_model, name) for name in ("minilm", "resnet50", "mobilenetv2")},
    "minilm-bf16": partial(_model, "minilm", precision="bf16"),
    "int8": _int8,
    "int8-calibrated": partial(_int8, is_calibrated=True),
    "pt2e": _pt2e,
    **{f"smollm2-{x or 'bf16'}": partial(_smollm2, x) for x in (None, "int8", "int4", "fp8")},
    "smollm2-streams": partial(_smollm2, "int8", streams=8, cache="f16"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="HEAD", metavar="COMMIT", help="default: HEAD")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--targets", nargs="+", default=_TARGETS)
    parser.add_argument("--only-into", type=Path, help="write the missing listings here, and stop")
    args = parser.parse_args()
    wanted = {f"{x}.{y.replace(':', '-')}.s": (x, y) for x in args.cases for y in args.targets}
    if args.only_into:
        for name, (case, target) in wanted.items():
            if not (args.only_into / name).exists():
                _write_listing(_CASES[case](target), args.only_into / name)
        return
    commit = _git("rev-parse", "--short", args.against).decode().strip()
    old, new = (_ROOT / "build/corpus" / each for each in (commit, "checkout"))
    for name in wanted:
        (new / name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=_git("archive", commit), check=True)
        children = [_start(Path(tree), old), _start(_ROOT, new)]
        if {each.wait() for each in children} != {0}:
            raise SystemExit("the corpus does not compile")
    verdicts = {
        name: _compare((old / name).read_text(), (new / name).read_text()) for name in wanted
    }
    for name, verdict in verdicts.items():
        print(f"{name:36} {verdict}")
    print(f"The listings are in {old} and {new}.")
    sys.exit(set(verdicts.values()) != {_SAME})


def _compare(old: str, new: str) -> str:
    if old == new:
        return _SAME
    before, after = _inner_loops(old), _inner_loops(new)
    sizes = f"{len(old.splitlines())} lines became {len(new.splitlines())}"
    if not (changed := (before - after).total()):
        return f"the same inner loops; {sizes}" if before else sizes
    lengths = " became ".join(str(sum(map(len, x.elements()))) for x in (before, after))
    return (
        f"{changed} of {before.total()} inner loops differ, whose instructions {lengths}; {sizes}"
    )


def _inner_loops(listing: str) -> Counter[tuple[str, ...]]:
    """Collects the sorted mnemonics of each innermost loop that multiplies vectors."""
    loops, straight = Counter[tuple[str, ...]](), list[tuple[int, str]]()
    for address, mnemonic, operands in _INSTRUCTION.findall(listing):
        straight.append((int(address, 16), mnemonic))
        if _JUMP.fullmatch(mnemonic):
            target = re.search(r"0x\w+$", operands)
            if target and straight[0][0] <= (start := int(target[0], 16)) < straight[-1][0]:
                body = sorted(name for at, name in straight if at >= start)
                loops.update([tuple(body)] if any(map(_MULTIPLY.match, body)) else [])
            straight = []
    return loops


def _start(tree: Path, listings: Path) -> "subprocess.Popen[bytes]":
    """Runs this script again, on that tree's compiler."""
    packages = os.pathsep.join(str(tree / each) for each in ("compiler", "runtime", "tools"))
    command = [sys.executable, *sys.argv, "--only-into", str(listings)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": packages})


def _write_listing(program: tw.Program, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        program.save("program.vmfb")
        with open("listing", "w") as listing, contextlib.redirect_stdout(listing):
            command_line(["objdump", "program.vmfb"])
        launches = "".join(f"{each.name}\n" for each in program.manifest.dispatches)
        text = launches + Path("listing").read_text()
    path.write_text(text.replace(str(_ROOT), "."))


def _git(*words: str) -> bytes:
    return subprocess.run(["git", *words], cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__":
    main()
