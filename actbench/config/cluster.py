"""What a study asks of Ray or Slurm. docs/clusters.md describes each key. None is part of a run's ID."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from actbench.config.fields import Count, Maybe, Natural, Positive, Section, Table

_OWN_OPTIONS = (
    *("array", "clusters", "cpus-per-task", "error", "job-name", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "signal", "time", "wait", "wrap"),
)
"""The sbatch options on which finding, following and requeueing a job depend."""


def _one_line(text: str) -> str:
    """Quoting cannot keep these characters inside an #SBATCH line."""
    if not text.isprintable() or "\\" in text:
        raise ValueError("cannot hold a line break, a control character or a backslash")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class ClusterSettings(Section):
    workers: Count = 16
    cpus: Count = 1
    gpus: Natural = 0
    memory_gb: Maybe[Positive] = None
    runs_per_task: Maybe[Count] = None
    retries: Natural = 3
    address: Maybe[Line] = None
    resources: Table[Positive] = Field(default_factory=dict)
    minutes: Count = 60
    partition: Maybe[Line] = None
    sbatch: Table[bool | int | Line] = Field(default_factory=dict)

    @property
    def has_accelerator(self) -> bool:
        return self.gpus > 0 or "TPU" in self.resources

    @field_validator("sbatch")
    @classmethod
    def _are_options(cls, options: dict[str, bool | int | str]) -> dict[str, bool | int | str]:
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option, such as 'account' or 'mail-type'")
            if name in _OWN_OPTIONS:
                raise ValueError(f"actbench sets {name!r} itself")
        return options

    @field_validator("resources")
    @classmethod
    def _are_custom(cls, resources: dict[str, float]) -> dict[str, float]:
        if resources.keys() & {"CPU", "GPU", "memory"}:
            raise ValueError("ask for these with cluster.cpus, cluster.gpus and cluster.memory_gb")
        return resources
