"""`tilewright export`, and the libraries that it writes."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import tilewright as tw
from qemu import ARM_LIBRARIES, emulator, on_haswell
from support import ROOT
from tilewright.codegen.library.cpu_features import read_features
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.mlir import ir
from tilewright.mlir.procedures import Procedure, constant, external, return_, word
from tilewright.mlir.records import Pointer
from tilewright.toolchain.cpu_devices import describe
from tilewright.toolchain.native_code import BASELINES, build_library
from tilewright.toolchain.resolve_targets import resolve_target
from tilewright_runtime.backends.native.abi import DTYPE_CODES, Status
from tilewright_runtime.system import cpu
from tilewright_tools.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler"),
]
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
# valgrind knows no AVX-512.
PORTABLE = "x86-64-v3" if cpu.host_architecture() == "x86_64" else "host"


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.full((3,), 10.0))

    def forward(self, index, amount):
        self.counts.index_add_(0, index, amount)
        amount *= 2
        return self.counts


class Kit(nn.Module):
    """Has the entry points that lifetimes.c calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("marks", torch.zeros(8, 1))
        # The checksum of so many weights is shared among threads.
        self.register_buffer("table", torch.cat([torch.ones(1), torch.rand(1_200_000)]))

    def twice(self, x):
        return x * 2

    def pick(self, x, index):
        return x + self.table[index]

    def mark(self, index):
        self.marks.index_copy_(0, index, torch.ones(1, 1))
        return torch.arange(8)[torch.arange(8) == index]

    def draw(self, x):
        return x + torch.randint(2**40, [1])


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def export(program, name, folder, *flags):
    return main(["export", str(program), "--name", name, "-o", str(folder), *flags])


def build_example(folder, name="net"):
    flags = ["-std=c99", *STRICT, "-L.", f"-l{name}", "-Wl,-rpath,$ORIGIN", "-o", "example"]
    run("cc", f"{name}_example.c", *flags, cwd=folder)
    return folder / "example"


@pytest.fixture(scope="module")
def exported(made_once):
    """A folder with the libraries `net` and `tally`, and `net`'s values for 200 rows."""
    return made_once("native-exported", export_net_and_tally)


def export_net_and_tally(folder):
    # The hidden layer is narrow, since valgrind emulates each multiplication slowly.
    model = nn.Sequential(nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, 128))
    x = torch.randn(200, 128)
    rows, targets = {0: torch.export.Dim("rows")}, "x86-64-v3,x86-64-v4,neoverse-n1"
    tw.compile(model, (x,), None, (rows,), targets).save(folder / "net.vmfb")
    tally = tw.compile(Tally(), (torch.tensor([0]), torch.ones(1)), target=PORTABLE)
    tally.save(folder / "tally.vmfb")
    assert [export(folder / f"{name}.vmfb", name, folder) for name in ("net", "tally")] == [0, 0]
    (folder / "values").write_bytes(torch.stack([x, model(x).detach()]).numpy().tobytes())


def under_valgrind():
    """Returns the start of a command. Unlike AddressSanitizer, valgrind sees generated code."""
    if not shutil.which("valgrind"):
        pytest.skip("valgrind is not installed; tools/run-tests installs it")
    checks = ["--leak-check=full", "--errors-for-leak-kinds=definite", "--show-leak-kinds=definite"]
    return ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=try", *checks]


@pytest.mark.parametrize(
    ("compiler", "checker"),
    [
        (["cc", "-std=c99", "-fsanitize=address"], list),
        (["c++", "-x", "c++"], list),
        (["cc", "-O1", "-DROUNDS=3"], under_valgrind),
    ],
    ids=["asan", "c++", "valgrind"],
)
def test_an_application_uses_and_misuses_two_libraries(exported, compiler, checker, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip("there is no C++ compiler")
    linking = [f"-L{exported}", f"-Wl,-rpath,{exported}", "-lnet", "-ltally", "-pthread"]
    source = Path(__file__).with_name("caller.c")
    run(*compiler, *STRICT, f"-I{exported}", source, *linking, "-o", tmp_path / "caller")
    assert run(*checker(), tmp_path / "caller", cwd=exported) == "done\n"


@pytest.fixture(scope="module")
def kit(made_once):
    """A folder with the library `kit`, and the program `lifetimes` that calls it."""
    return made_once("native-kit", export_kit)


def export_kit(folder):
    model = Kit()
    x, index, length = torch.ones(5), torch.tensor([0]), {0: torch.export.Dim("length")}
    entries = {
        "twice": tw.Entry(model.twice, (x,), dynamic_shapes=(length,)),
        "pick": tw.Entry(model.pick, (x, index), dynamic_shapes=(length, None)),
        "mark": tw.Entry(model.mark, (index,)),
        "draw": tw.Entry(model.draw, (index,)),
    }
    tw.compile(entries, target=PORTABLE).save(folder / "kit.vmfb")
    assert export(folder / "kit.vmfb", "kit", folder) == 0
    source = Path(__file__).with_name("lifetimes.c")
    run("cc", *STRICT, "-I.", source, "-L.", "-lkit", "-o", "lifetimes", cwd=folder)


@pytest.mark.parametrize("checker", [list, under_valgrind], ids=["plain", "valgrind"])
def test_results_state_and_seeds_last_as_the_header_says(kit, checker):
    environment = os.environ | {"LD_LIBRARY_PATH": "."}
    assert run(*checker(), "./lifetimes", cwd=kit, env=environment) == "done\n"


def test_damage_is_found_in_every_threads_share_of_the_weights(kit, tmp_path):
    library = ctypes.CDLL(shutil.copy(kit / "libkit.so", tmp_path))
    whole, program = (kit / "kit.weights").read_bytes(), ctypes.c_void_p()
    for at in (0, (4 << 20) - 1, 4 << 20, len(whole) - 1):
        damaged = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        (tmp_path / "kit.weights").write_bytes(damaged)
        assert library.kit_create(ctypes.byref(program), 2) == Status.BAD_WEIGHTS
    (tmp_path / "kit.weights").write_bytes(whole)
    assert library.kit_create(ctypes.byref(program), 1) == Status.OK
    library.kit_destroy(program)


def test_it_is_small_exports_only_its_names_and_needs_only_libc(exported):
    library = exported / "libnet.so"
    with library.open("rb") as file:
        symbols = [x for x in ELFFile(file).get_section_by_name(".dynsym").iter_symbols() if x.name]
    defined = {each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"}
    assert defined == {
        f"net_{x}" for x in ("create", "main", "reset", "seed", "destroy", "last_error", "target")
    }
    libc = ctypes.CDLL("libc.so.6")
    assert all(hasattr(libc, each.name) for each in symbols if each.name not in defined)
    assert library.stat().st_size < 400_000


def test_a_seed_gives_the_numbers_that_it_gives_in_python(kit, tmp_path):
    (tmp_path / "dice.c").write_text("""
        #include <stdio.h>
        #include "kit.h"
        int main(void) {
          int64_t zero = 0;
          kit_program *program;
          tw_tensor in = {&zero, TW_I64, 1, {1}}, out = {0};
          if (kit_create(&program, 1) || kit_seed(program, 7)) return 1;
          if (kit_draw(program, &in, &out)) return 1;
          printf("%ld", (long)*(int64_t *)out.data);
        }""")
    linking = [f"-I{kit}", f"-L{kit}", "-lkit", f"-Wl,-rpath,{kit}"]
    run("cc", "-std=c99", *STRICT, "dice.c", *linking, "-o", "dice", cwd=tmp_path)
    (program := tw.load(kit / "kit.vmfb")).seed(7)
    assert int(run(tmp_path / "dice")) == program["draw"](torch.tensor([0]))


def test_the_folder_can_move_and_damaged_weights_are_refused(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "moved here")
    example, weights = build_example(folder), folder / "net.weights"
    assert run(example) == "output 0: [24, 128]\n"
    whole = weights.read_bytes()
    swapped = whole[8:16] + whole[:8] + whole[16:]
    for contents in (whole[:-64], whole[:-1] + bytes([whole[-1] ^ 128]), swapped, None):
        weights.unlink() if contents is None else weights.write_bytes(contents)
        done = subprocess.run(example, capture_output=True, text=True)
        assert done.returncode == 1 and str(weights) in done.stderr
        assert ("No such file" if contents is None else "damaged") in done.stderr


def test_it_picks_the_code_for_its_cpu_or_names_what_that_lacks(exported, tmp_path):
    library, program = ctypes.CDLL(exported / "libnet.so"), ctypes.c_void_p()
    library.net_target.restype = ctypes.c_char_p
    assert library.net_create(ctypes.byref(program), 1) == Status.OK
    assert library.net_target(program).decode() == tw.load(exported / "net.vmfb").target
    library.net_destroy(program)
    example = build_example(shutil.copytree(exported, tmp_path / "all"))
    assert on_haswell(example).stdout == "output 0: [24, 128]\n"
    assert export(exported / "net.vmfb", "net", tmp_path, "--target", "x86-64-v4") == 0
    done = on_haswell(build_example(tmp_path))
    assert done.returncode == 1 and "built for x86-64-v4, but this CPU lacks avx512" in done.stderr


def test_it_sees_the_features_that_python_does(tmp_path):
    names, architecture = [], cpu.host_architecture()

    def mask():
        names.extend(has := read_features())
        return_(sum((word(each) << at for at, each in enumerate(has.values())), word(0)))

    with new_context(), ir.Location.unknown():
        define = lambda: Procedure("mask", mask).export("mask")  # noqa: E731
        code = build_library(define, architecture, BASELINES[architecture], Options())
    (tmp_path / "mask.so").write_bytes(code)
    found = ctypes.CDLL(tmp_path / "mask.so").mask()
    assert {x: bool(found >> at & 1) for at, x in enumerate(names)} == {
        x: cpu.has_feature(x) for x in names
    }
    features = describe(resolve_target("host").device).features
    assert cpu.CHECKED_FEATURES.intersection(features) <= set(names)


def test_a_library_for_arm_runs_under_qemu(exported, tmp_path):
    """There is no C compiler for Arm, so the caller is a library that runs as it is loaded."""
    if not ARM_LIBRARIES.exists():
        pytest.skip("there are no libraries for Arm; tools/run-tests installs them")
    assert export(exported / "net.vmfb", "net", tmp_path, "--architecture", "aarch64") == 0
    x, expected = torch.frombuffer(
        bytearray((exported / "values").read_bytes()), dtype=torch.float32
    ).chunk(2)

    def call():
        header = 2 << 32 | DTYPE_CODES["f32"]
        given = Pointer.holding(constant(x.numpy().tobytes()), header, 200, 128, *[0] * 10)
        result, program = Pointer.holding(*[0] * 14), Pointer.on_stack()
        status = external("net_create", program, 3) | external(
            "net_main", program.get(), given, result
        )
        external("write", 1, result.get(), x.nbytes)
        external("_exit", status)

    with new_context(), ir.Location.unknown():
        define = lambda: Procedure("call", call).export("call")  # noqa: E731
        flags = ["--init=call", str(tmp_path / "libnet.so"), f"--rpath={tmp_path}"]
        (tmp_path / "caller.so").write_bytes(
            build_library(define, "aarch64", "generic", Options(), flags)
        )
    qemu = [
        *emulator("aarch64", "neoverse-n1"),
        "-L",
        ARM_LIBRARIES,
        "-E",
        f"LD_PRELOAD={tmp_path}/caller.so",
    ]
    done = subprocess.run(
        [*qemu, ARM_LIBRARIES / "lib/libc.so.6"], capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(
        torch.frombuffer(bytearray(done.stdout), dtype=torch.float32), expected
    )


@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
def test_cmake_finds_the_package(exported, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
    cmake_minimum_required(VERSION 3.21)
    project(User C)
    find_package(tally CONFIG REQUIRED)
    add_executable(app {exported}/tally_example.c)
    target_link_libraries(app PRIVATE tally::tally)""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={exported}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/app") == "output 0: [3]\n"


def test_names_in_the_model_stay_text(tmp_path):
    key = "*/ #error ??/\\\n é %n %s /*"
    program = tw.compile(lambda x: {key: x[key].sum()}, ({key: torch.ones(2)},))
    program.save(tmp_path / "odd.vmfb")
    assert export(tmp_path / "odd.vmfb", "net", tmp_path) == 0
    assert run(build_example(tmp_path)) == "output 0: []\n"


@pytest.mark.parametrize(
    ("file", "name", "words"),
    [
        *(("format7", name, "not a C identifier") for name in ("my-net", "1st", "", "é", "a\n")),
        *(("format7", name, "clash with the C library") for name in ("pthread", "timer", "m")),
        ("format6", "net", "compile it again"),
        ("format3-lavapipe", "net", "only one for the CPU"),
    ],
)
def test_what_cannot_be_exported_is_refused(file, name, words, tmp_path, capsys):
    assert export(ROOT / f"test/fixtures/{file}.vmfb", name, tmp_path / "out") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
