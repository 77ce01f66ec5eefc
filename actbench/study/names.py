"""Lists every name that a config can use."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path

from actbench.activations import describe_catalogue
from actbench.config.defaults import DEFAULTS
from actbench.data import all_sources
from actbench.data.arrays import OWN_SOURCES
from actbench.models import MODELS
from actbench.models.init import RULES
from actbench.plugins import FunctionRegistry, load_plugins
from actbench.tasks.heads import LOSSES
from actbench.tasks.metrics import METRICS
from actbench.tasks.scoring import OWN_METRICS
from actbench.training.optimizers import DESCRIPTIONS, OWN_OPTIMIZERS


def known_names(plugins: Iterable[Path] = ()) -> dict[str, dict[str, str]]:
    """Return a line about each name, by kind and then by name, after loading the plugin files."""
    load_plugins(plugins)
    return {
        "activations": {
            row["name"]: "; ".join(filter(None, (row["formula"], row["knobs"]))) for row in describe_catalogue()
        },
        "models": {name: _arguments(family.parameters_under(DEFAULTS)) for name, family in sorted(MODELS.items())},
        "data": {name.replace(":", ":NAME"): ", ".join(source.tasks) for name, source in all_sources().items()}
        | _own(OWN_SOURCES),
        "init": dict(RULES),
        "optimizers": DESCRIPTIONS | _own(OWN_OPTIMIZERS),
        "losses": _own(LOSSES),
        "metrics": {name: _direction(metric.higher_is_better) for name, metric in METRICS.items()}
        | {name: _direction(plugin.declared["higher_is_better"]) for name, plugin in OWN_METRICS.items()},
    }


def _own(registry: FunctionRegistry) -> dict[str, str]:
    return {name: _arguments(plugin.parameters) for name, plugin in registry.items()}


def _direction(higher_is_better: bool) -> str:
    return f"{'higher' if higher_is_better else 'lower'} is better"


def _arguments(parameters: Mapping[str, inspect.Parameter]) -> str:
    return ", ".join(
        name if parameter.default is inspect.Parameter.empty else f"{name}={parameter.default!r}"
        for name, parameter in parameters.items()
    )
