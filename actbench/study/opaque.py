"""Observes what a trace cannot show: the effect of a program's callbacks and foreign functions.

A callback is called on fixed inputs of all sizes, and its results are hashed together with the files that it reads. A
foreign function, or a callback that takes none of those inputs, is observed by running the whole program once.

Results can differ in their last bit between processors, and another machine then trains the runs again. A change that
alters no observed result and no such file goes unseen, as does one that is made while the study runs.
"""

import contextlib
import functools
import hashlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from actbench.models.rewriting import within

_CALLBACKS = ("pure_callback", "io_callback")
_FOREIGN = ("ffi_call", "buffer_callback", "call_tf")
_VALUES = 1024
"""The least number of values that a callback gets of each kind of input, unless that takes more than `_MOST_CALLS`."""
_MOST_CALLS = 16
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_watchers: list[set[str]] = []


def observe(jaxpr: core.Jaxpr, program: Callable[..., Any], arguments: Sequence[Any]) -> list[str] | None:
    """Return digests of what the program's opaque calls do, or None if it has none that return anything.

    Args:
        jaxpr: The traced program.
        program: The same program as a function.
        arguments: Its arguments, as arrays or as shapes.
    """
    equations = (inner for equation in jaxpr.eqns for inner in (equation, *within(equation)))
    calls = [each for each in equations if each.primitive.name in (*_CALLBACKS, *_FOREIGN) and each.outvars]
    if not calls:
        return None

    def results() -> list[str]:
        found = [_of_callback(call) if call.primitive.name in _CALLBACKS else None for call in calls]
        return [each for each in found if each] if all(found) else [_of_program(program, arguments)]

    # The first pass loads what is imported or cached on first use, so that the second opens the same files every time.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        results()
        with _opened_files() as files:
            found = results()
    return [*found, *sorted(_of_file(Path(file)) for file in files if not file.startswith(_SYSTEM))]


def _of_callback(equation: Any) -> str | None:
    """Hash a callback's results on ordinary, positive and far-flung inputs. None if no call gave finite results."""
    rng, found, has_worked = np.random.default_rng(0), hashlib.sha256(), False
    draws: list[Callable[[Any], np.ndarray]] = [
        lambda shape: 3 * rng.standard_normal(shape),
        rng.random,
        lambda shape: np.ldexp(rng.uniform(-1, 1, shape), rng.integers(-12, 17, shape)),
    ]
    inputs = [variable.aval for variable in equation.invars]
    size = max([1, *(aval.size for aval in inputs)])
    for draw in draws * min(_MOST_CALLS, math.ceil(_VALUES / size)):
        try:
            results = equation.params["callback"](*(jnp.asarray(draw(aval.shape), aval.dtype) for aval in inputs))
            arrays = list(map(np.asarray, results))
        except Exception as error:
            found.update(type(error).__name__.encode())
            continue
        has_worked = has_worked or all(np.isfinite(array).all() for array in arrays)
        for array in arrays:
            found.update(array.tobytes())
    return found.hexdigest() if has_worked else None


def _of_program(program: Callable[..., Any], arguments: Sequence[Any]) -> str:
    """Hash the results of the whole program. They depend on the device's rounding, so another device retrains."""
    rng = np.random.default_rng(0)

    def filled(leaf: Any) -> Any:
        return np.asarray(rng.random(leaf.shape), leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    try:
        results = jax.tree.leaves(jax.block_until_ready(program(*jax.tree.map(filled, arguments))))
    except Exception:
        return os.urandom(8).hex()  # Nothing shows that it is the same as before.
    arrays = (np.asarray(each) for each in results if not jnp.issubdtype(each.dtype, jax.dtypes.prng_key))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _of_file(path: Path) -> str:
    try:
        with path.open("rb") if path.is_file() else contextlib.nullcontext() as file:
            return hashlib.file_digest(file, "sha256").hexdigest() if file else ""
    except OSError:
        return ""


@contextlib.contextmanager
def _opened_files() -> Iterator[set[str]]:
    """Collect the paths that Python opens for reading within this context."""
    _install_hook()
    _watchers.append(files := set[str]())
    try:
        yield files
    finally:
        _watchers.pop()


@functools.cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so it is added once, and only in a process that plans a callback."""

    def hook(event: str, details: tuple[Any, ...]) -> None:
        if _watchers and event == "open":
            path, _, flags = details
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _watchers[-1].add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100  `resolve` would follow links.

    sys.addaudithook(hook)
