"""Looks up the Ray or Slurm engine by name. Each needs an optional dependency, which is imported only on use."""

import importlib.util

from actbench.config.cluster import ClusterSettings
from actbench.errors import InputError, unknown
from actbench.executors.task import Engine
from actbench.store import StudyFolder
from actbench.study.progress import Progress

_LIBRARIES = {"ray": "ray", "slurm": "submitit"}


def find_engine(executor: str, settings: ClusterSettings, folder: StudyFolder, progress: Progress) -> Engine:
    if executor not in _LIBRARIES:
        raise unknown("executor", executor, ["local", *_LIBRARIES])
    if importlib.util.find_spec(_LIBRARIES[executor]) is None:
        raise InputError(
            f"the {executor} executor needs {_LIBRARIES[executor]}, which is not installed. "
            f"Install actbench with its {executor} extra: pip install 'PATH[{executor}]'"
        )
    if executor == "ray":
        from actbench.executors.on_ray import RayEngine

        return RayEngine(settings, progress)
    from actbench.executors.on_slurm import SlurmEngine

    return SlurmEngine(settings, folder, progress)
