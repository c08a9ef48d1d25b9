"""Chooses the back end for a file, by the code that the file has for this machine."""

from tilewright_runtime.backends.cuda.runner import CudaRunner
from tilewright_runtime.backends.iree.runner import IreeRunner
from tilewright_runtime.backends.native.runner import NativeRunner
from tilewright_runtime.backends.native.unguarded import UnguardedRunner
from tilewright_runtime.backends.runner import Runner
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.variants import check_runs_here
from tilewright_runtime.tracing.log import EventLog


def start_runner(artifact: Artifact, threads: int, log: EventLog | None) -> Runner:
    """Loads a program onto its devices, or raises LoadError if this machine cannot run it."""
    if artifact.manifest.target:
        check_runs_here(artifact.manifest.target)
    if artifact.native:
        native = UnguardedRunner if artifact.manifest.has_unguarded_library else NativeRunner
        return native(artifact, threads, log)
    return CudaRunner(artifact, log) if artifact.cuda_host else IreeRunner(artifact, threads, log)
