"""This module loads users' own data sources, which are functions that return the arrays of an .npz."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from actbench.data.arrays import choose_arrays, from_arrays
from actbench.data.cache import in_memory_or_on_disk
from actbench.data.dataset import Dataset
from actbench.data.memory import check_room
from actbench.data.request import Request
from actbench.data.scaling import blocks
from actbench.errors import concerning
from actbench.plugins import BoundPlugin, FunctionRegistry

OWN_SOURCES = FunctionRegistry("source")


def source(function: Callable[..., Any] | None = None, /) -> Any:
    """Register a function as a data source, which `data.source` can then name, as in "moons(n=500)".

    Args:
        function: A function that returns a dictionary with the keys of an .npz: `x` and `y`, or `x_train`, `y_train`
            and any of `x_val`, `y_val`, `x_test` and `y_test`. Inputs have shape (examples, ...), and targets
            (examples,) or (examples, outputs). It must return the same arrays on every call, so it seeds its own random
            numbers.

    Returns:
        The function, unchanged.

    Example:
        @actbench.source
        def moons(n=1000):
            x, y = sklearn.datasets.make_moons(n, noise=0.2, random_state=0)
            return {"x": x, "y": y}
    """
    return OWN_SOURCES.register(function)


def load_own(request: Request) -> Dataset:
    """Load a user's source. It is called twice, since a study on data that varies could not be continued or tested."""
    with concerning("data.source"):
        plugin = OWN_SOURCES.bind(request.settings.source)
    first = _digest(_arrays(plugin)[0])
    arrays, unread = _arrays(plugin)
    if _digest(arrays) != first:
        raise plugin.refusal("returns other data on each call. Seed its random numbers inside the function.")

    def load() -> Dataset:
        check_room(request.settings.source, 2 * sum(array.nbytes for array in arrays.values()))
        return from_arrays(arrays, unread, request.settings)

    return in_memory_or_on_disk(request.settings, [first, unread], load)


def _arrays(plugin: BoundPlugin) -> tuple[dict[str, np.ndarray], list[str]]:
    """Call a user's source, and return the splits' arrays and the names of its other arrays."""
    with plugin.blamed():
        result = plugin()
    if not (isinstance(result, Mapping) and all(isinstance(key, str) for key in result)):
        raise plugin.refusal(f'must return a dictionary such as {{"x": x, "y": y}}, not {type(result).__name__}')
    wanted, unread = choose_arrays(f"the source {plugin.plugin.name}", result)
    arrays = {}
    for key, spelled in wanted.items():
        with plugin.blamed(f"returns a value for {spelled} that is no array:"):
            array = np.asarray(result[spelled])
            # pandas keeps text, and columns of mixed types, as Python objects.
            is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)
            arrays[key] = array.astype(str if is_text else float) if array.dtype == object else array
    return arrays, unread


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the arrays a block at a time, since they may be memory-mapped."""
    digest = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        digest.update(repr((key, array.dtype, array.shape)).encode())
        for rows in blocks(array) if array.ndim else [...]:
            digest.update(array[rows].tobytes())
    return digest.hexdigest()
