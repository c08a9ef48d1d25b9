"""Runs programs on other CPUs, under qemu-user."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
# qemu has no model of the Neoverse V2, and its `max` has all the instructions.
ARM_MODELS = {"cortex-a72": "cortex-a72", "neoverse-n1": "neoverse-n1", "neoverse-v2": "max"}


def emulator(architecture, model):
    if not (found := shutil.which(f"qemu-{architecture}-static")):
        pytest.skip("qemu-user-static is not installed")
    return [found, "-cpu", model]


def on_haswell(*command):
    """A command of this machine's, on a CPU that has AVX2 and no AVX-512."""
    if platform.machine() != "x86_64":
        pytest.skip("this machine's programs are not for x86-64")
    command = [*emulator("x86_64", "Haswell"), *command]
    return subprocess.run(command, capture_output=True, text=True)


def on_arm(program, cpu, folder, *args):
    """The results, all of f32. `iree-run-module` runs the program."""
    runner = Path(sys.executable).with_name("iree-run-module-aarch64")
    is_native = platform.machine() == "aarch64"
    if not runner.exists() or not (is_native or ARM_LIBRARIES.exists()):
        pytest.skip("there is no runtime for Arm; tools/run-tests fetches one")
    command = emulator("aarch64", ARM_MODELS[cpu]) + ([] if is_native else ["-L", ARM_LIBRARIES])
    flags, outputs = module_flags(program, folder, args)
    done = subprocess.run([*command, runner, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [torch.from_numpy(np.load(each)) for each in outputs]


def module_flags(program, folder, args):
    """For `iree-run-module`, and the files that it then writes."""
    program.save(folder / "program.vmfb")
    flags = [f"--module={folder}/program.vmfb", "--device=local-sync", "--function=main"]
    for number, (spec, tensor) in enumerate(zip(program.signature.inputs, args, strict=True)):
        (path := folder / f"{number}.bin").write_bytes(
            tensor.contiguous().view(torch.uint8).numpy()
        )
        flags.append(f"--input={'x'.join(map(str, tensor.shape))}x{spec.dtype.name}=@{path}")
    outputs = [folder / f"result{at}.npy" for at in range(len(program.signature.outputs))]
    return flags + [f"--output=@{each}" for each in outputs], outputs
