"""Counts the CPUs that a process can keep busy, from the files that the runtime's table lists."""

from tilewright.mlir.procedures import (
    Variable,
    Word,
    as_int,
    external,
    forever,
    procedure,
    return_,
    when,
)
from tilewright.mlir.records import WORD, Pointer
from tilewright_runtime.backends.native.abi import MASK_BYTES, MAX_THREADS
from tilewright_runtime.system.threads import CGROUPS, MEMBERSHIPS, QUOTA_FILES

PATH_BYTES = 4096

# How a line of /proc/self/cgroup names version 2, or has `cpu` in its list for version 1.
_CPU_CONTROLLERS = ("::", ":cpu:", ":cpu,", ",cpu,", ",cpu:")


@procedure
def read_affinity(mask: Word) -> None:
    """Writes the calling thread's affinity to `mask`, and returns the number of its CPUs."""
    external("memset", mask, 0, MASK_BYTES)
    external("sched_getaffinity", 0, MASK_BYTES, mask)
    return_(as_int(external("__sched_cpucount", MASK_BYTES, mask)).max(1))


@procedure
def usable_threads() -> None:
    allowed = read_affinity(Pointer.on_stack(MASK_BYTES // WORD))
    return_(allowed.min(quota(str(CGROUPS), str(MEMBERSHIPS))))


@procedure
def quota(root: Word, memberships: Word) -> None:
    """Returns the least CPU quota of the process's control groups and of all those above them.

    `memberships` names a file of lines such as `0::/a/b` for version 2 of control groups, and
    `4:cpu,cpuacct:/a/b` for version 1. `root` is the folder in which both are mounted.
    """
    least, line = Variable(_least_quota(root, Pointer.holding(0))), _text()
    with when(file := external("fopen", memberships, "re")):
        with forever() as leave_if:
            leave_if(external("fgets", line, PATH_BYTES, file).equals(0))
            Pointer(line + external("strcspn", line, "\n"), size=1).set(0)
            with when(group := external("strchr", line, ord("/"))):
                controllers = _text()
                external("snprintf", controllers, PATH_BYTES, "%.*s", group - line, line)
                found = [external("strstr", controllers, each) for each in _CPU_CONTROLLERS]
                with when(sum(found[1:], found[0])):
                    least.set(least.get().min(_least_quota(root, group)))
        external("fclose", file)
    return_(least.get())


@procedure
def _least_quota(root: Word, group: Word) -> None:
    """Returns the least quota of a group and its ancestors. It cuts the text of `group` short."""
    least = Variable(MAX_THREADS)
    with forever() as leave_if:
        limit = Pointer.holding(0, 0, 0)
        for tree, files in QUOTA_FILES.items():
            for at, file in enumerate(files):
                _read_numbers(f"%s/{tree}%s/{file}", root, group, limit[at])
        time, period = limit[0].get(), limit[1].get()
        with when((time > 0) & (period > 0)):
            least.set(least.get().min((time + period - 1) / period))
        leave_if((slash := external("strrchr", group, ord("/"))).equals(0))
        Pointer(slash, size=1).set(0)
    return_(least.get())


@procedure
def _read_numbers(pattern: Word, root: Word, group: Word, numbers: Pointer) -> None:
    """Reads up to two numbers from a file, and leaves the words of those that it lacks alone."""
    external("snprintf", path := _text(), PATH_BYTES, pattern, root, group)
    with when(file := external("fopen", path, "re")):
        external("fscanf", file, "%ld %ld", numbers[0], numbers[1])
        external("fclose", file)


def _text() -> Word:
    return Pointer.on_stack(PATH_BYTES // WORD).address
