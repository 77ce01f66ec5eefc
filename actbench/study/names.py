"""Every name that a config can use."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from actbench.activations import describe_catalogue
from actbench.data import all_sources
from actbench.models import MODELS
from actbench.models.family import Family
from actbench.models.init import RULES
from actbench.plugins import load_plugins


def known_names(plugins: Iterable[Path] = ()) -> dict[str, dict[str, str]]:
    """By kind, each name with a line about it."""
    load_plugins(plugins)
    return {
        "activations": {
            row["name"]: "; ".join(filter(None, (row["formula"], row["knobs"]))) for row in describe_catalogue()
        },
        "models": {name: _arguments(family) for name, family in MODELS.items()},
        "data": {name.replace(":", ":NAME"): ", ".join(source.tasks) for name, source in all_sources().items()},
        "init": dict.fromkeys(RULES, ""),
    }


def _arguments(family: Family) -> str:
    return ", ".join(
        name if parameter.default is inspect.Parameter.empty else f"{name}={parameter.default!r}"
        for name, parameter in family.parameters.items()
    )
