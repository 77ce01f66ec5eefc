"""Model families, the layers that they are made of, their initialisation and their budgets.

A `ModelSpec` is a family with its arguments. A `ModelConfig` adds the activation and the data's shapes, and a `Network`
turns that into pure functions of a tree of parameters.
"""

from actbench.models import families  # noqa: F401  Importing them registers them.
from actbench.models.budget import PLAIN, Budget, Counts, Match
from actbench.models.family import MODELS, ModelSpec, model, resolve_model
from actbench.models.init import choose_rule
from actbench.models.network import Hyperparameters, ModelConfig, Network, Tree, Weights

__all__ = [
    "MODELS",
    "PLAIN",
    "Budget",
    "Counts",
    "Hyperparameters",
    "Match",
    "ModelConfig",
    "ModelSpec",
    "Network",
    "Tree",
    "Weights",
    "choose_rule",
    "model",
    "resolve_model",
]
