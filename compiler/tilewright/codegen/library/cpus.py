"""Counts the CPUs that a process can keep busy, as the runtime's `system.threads` does."""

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
from tilewright_runtime.backends.native.abi import MAX_THREADS

MASK_BYTES = 128
"""The size of the C library's `cpu_set_t`."""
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
    return_(allowed.min(quota("/sys/fs/cgroup", "/proc/self/cgroup")))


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
    """Looks at a group and its ancestors in both versions. It cuts the text of `group` short."""
    least = Variable(MAX_THREADS)
    with forever() as leave_if:
        limit = Pointer.holding(0, 0, 0)
        _read_numbers("%s%s/cpu.max", root, group, limit)
        _read_numbers("%s/cpu%s/cpu.cfs_quota_us", root, group, limit)
        _read_numbers("%s/cpu%s/cpu.cfs_period_us", root, group, limit[1])
        time, period = limit[0].get(), limit[1].get()
        with when((time > 0) & (period > 0)):
            least.set(least.get().min((time + period - 1) / period))
        leave_if((slash := external("strrchr", group, ord("/"))).equals(0))
        Pointer(slash, size=1).set(0)
    return_(least.get())


@procedure
def _read_numbers(pattern: Word, root: Word, group: Word, numbers: Pointer) -> None:
    """Reads up to two numbers from a file, and leaves the cells of those that it lacks alone."""
    external("snprintf", path := _text(), PATH_BYTES, pattern, root, group)
    with when(file := external("fopen", path, "re")):
        external("fscanf", file, "%ld %ld", numbers[0], numbers[1])
        external("fclose", file)


def _text() -> Word:
    return Pointer.on_stack(PATH_BYTES // WORD).address
