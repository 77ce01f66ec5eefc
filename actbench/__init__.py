"""Controlled comparisons of activation functions.

The public names are imported on first use, so that `import actbench` loads no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from actbench.cards import defer_cuda_plugin
from actbench.version import VERSION

if TYPE_CHECKING:
    from actbench.activations import activation
    from actbench.analysis.paired import compare
    from actbench.api import judge, load, run
    from actbench.config import default_config
    from actbench.data.arrays import source
    from actbench.errors import ActbenchError, InputError
    from actbench.models import model
    from actbench.queries import check, inspect, plan, pool, probe
    from actbench.resolve import get_activation
    from actbench.standard.running import bench
    from actbench.tasks.heads import loss
    from actbench.tasks.scoring import metric
    from actbench.torch_export.modules import to_torch
    from actbench.training.optimizers import optimizer
    from actbench.translation import from_torch

defer_cuda_plugin()

__version__ = VERSION
__all__ = [
    "ActbenchError",
    "InputError",
    "activation",
    "bench",
    "check",
    "compare",
    "default_config",
    "from_torch",
    "get_activation",
    "inspect",
    "judge",
    "load",
    "loss",
    "metric",
    "model",
    "optimizer",
    "plan",
    "pool",
    "probe",
    "run",
    "source",
    "to_torch",
]

_HOMES = {
    "ActbenchError": "errors",
    "InputError": "errors",
    "activation": "activations",
    "bench": "standard.running",
    "check": "queries",
    "compare": "analysis.paired",
    "default_config": "config",
    "from_torch": "translation",
    "get_activation": "resolve",
    "inspect": "queries",
    "judge": "api",
    "load": "api",
    "loss": "tasks.heads",
    "metric": "tasks.scoring",
    "model": "models",
    "optimizer": "training.optimizers",
    "plan": "queries",
    "pool": "queries",
    "probe": "queries",
    "run": "api",
    "source": "data.arrays",
    "to_torch": "torch_export.modules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'actbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"actbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
