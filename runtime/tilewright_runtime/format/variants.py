"""Chooses among the CPUs that a program has kernels for, and refuses code that would not run."""

from tilewright_runtime.errors import LoadError
from tilewright_runtime.format.manifest import Manifest, TargetInfo, Variant
from tilewright_runtime.system.cpu import has_feature, host_architecture

IMPORT = "tilewright.target"
"""The function, from a device to a position in `variants`, that the module calls as it loads."""


def choose_variant(manifest: Manifest, forced: str | None) -> Variant | None:
    """Returns the best variant that runs here, or else the closest; None if there is one CPU."""
    targets = [each.target for each in manifest.variants] or filter(None, [manifest.target])
    names = [each.cpu for each in targets]
    if forced is not None and forced not in names:
        raise LoadError(f"it has no kernels for {forced}, only for {', '.join(names or ['a GPU'])}")
    if not manifest.variants:
        return None
    if forced is not None:
        return manifest.variants[names.index(forced)]
    native = [x for x in manifest.variants if x.target.architecture == host_architecture()]
    return next((x for x in native if not obstacle(x.target)), (native or manifest.variants)[-1])


def obstacle(target: TargetInfo) -> str | None:
    """Returns the reason why this machine cannot run the target's code, or None if it can."""
    if target.architecture != host_architecture():
        return f"it is {target.architecture} code and this machine is {host_architecture()}"
    missing = [name for name in target.features if not has_feature(name)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


def check_runs_here(target: TargetInfo) -> None:
    """Raises LoadError for code that would otherwise die of SIGILL."""
    if problem := obstacle(target):
        raise LoadError(
            f"the program was built for {target.cpu}, but {problem}; "
            "compile it with the target 'host'"
        )
