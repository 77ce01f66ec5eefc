"""Executors, which train a study's runs on this machine, on Ray or on Slurm. Workers share only the study folder."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from actbench.environ import configure_gpu_memory
from actbench.store import StudyFolder
from actbench.study.progress import Progress

if TYPE_CHECKING:
    from actbench.study.plan import Plan
    from actbench.study.stages import Machines


@contextlib.contextmanager
def driving(executor: str) -> Iterator[None]:
    """A context in which to read, plan and run a study. A cluster's driver leaves the accelerators to its workers."""
    configure_gpu_memory()
    if executor == "local":
        yield
        return
    from actbench.runtime import on_cpu

    with on_cpu():
        yield


def machines_for(executor: str, plan: "Plan", folder: StudyFolder, progress: Progress) -> "Machines":
    """Return what runs a plan's stages. Nothing is written until it is put to work.

    Args:
        executor: "local", "ray" or "slurm". The last two take what they ask for from the config's `cluster` keys.
        plan: The study's plan.
        folder: The study folder, which a cluster's workers must see at the same path.
        progress: Receives the stages, the finished runs and any warnings.
    """
    # A worker imports this package too, and must choose its devices before JAX is loaded.
    from actbench.executors.cluster import Cluster
    from actbench.executors.local import ThisMachine

    return ThisMachine(plan, folder, progress) if executor == "local" else Cluster(executor, plan, folder, progress)
