"""The names that configs may use, and the files that add to them."""

from actbench.plugins.fingerprint import Source, calling_source
from actbench.plugins.functions import BoundPlugin, FunctionRegistry
from actbench.plugins.registry import Registry, load_plugins, own_names, watching_definitions

__all__ = [
    "BoundPlugin",
    "FunctionRegistry",
    "Registry",
    "Source",
    "calling_source",
    "load_plugins",
    "own_names",
    "watching_definitions",
]
