"""An activation as a function of NumPy arrays, with its derivatives, in any precision. The lab measures through it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from actbench.activations.definition import Activation, Definition

CHUNK = 4096
"""Inputs are padded to multiples of this, so that a function is compiled once for all sizes."""
Keywords = tuple[tuple[str, Any], ...]


@contextlib.contextmanager
def precision(dtype: str = "float64") -> Iterator[None]:
    """Compute on the host, in 64-bit mode only for float64. Overflow is data here, so NumPy keeps quiet about it."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    with (
        jax.enable_x64(dtype == "float64"),
        jax.default_device("cpu") if "cpu" in platforms else contextlib.nullcontext(),
        np.errstate(all="ignore"),
    ):
        yield


@functools.lru_cache(maxsize=256)
def can_trace_knobs(definition: "Definition", options: Keywords) -> bool:
    knobs = dict.fromkeys(definition.knobs, jax.ShapeDtypeStruct((), jnp.float32))
    function = functools.partial(definition.function, **dict(options))
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct((2, 8), jnp.float32), **knobs)
    except Exception:
        return False
    return True


@dataclass(frozen=True)
class Curve:
    """Inputs and results are float64 arrays. The work between them is done in `dtype`, and in reverse mode."""

    activation: "Activation"
    dtype: str = "float64"

    def value(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 0)

    def slope(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 1)

    def curvature(self, z: Any) -> np.ndarray:
        return self._pointwise(z, 2)

    def knob_slope(self, z: Any, knob: str) -> np.ndarray:
        return self._pointwise(z, knob)

    def rows(self, z: np.ndarray) -> np.ndarray:
        """The values for an array that is passed whole, as a vector activation needs."""
        with precision(self.dtype):
            return np.asarray(self.program(0)(z.astype(jnp.dtype(self.dtype)))).astype(np.float64)

    def program(self, derivative: int | str) -> Callable[[Any], jax.Array]:
        """The compiled derivative of this order, or in this knob. Call it inside `precision`."""
        activation = self.activation
        # Python floats are weakly typed, so as arguments they promote no more than constants would.
        traced = dict(activation.knobs) if activation.traceable_knobs else {}
        constants = {**activation.options, **({} if traced else activation.knobs)}
        compiled = _compiled(activation.definition, tuple(constants.items()), derivative)
        return lambda z: compiled(z, traced)

    @functools.cached_property
    def epsilon(self) -> float:
        """The rounding of the work. A function that computes in float32 has float32's, whatever it is given."""
        with precision(self.dtype):
            text = str(jax.make_jaxpr(self.program(0))(np.zeros((3, 13), jnp.dtype(self.dtype))))
        inner = [name for code, name in (("f32", "float32"), ("f16", "bfloat16")) if f"{code}[3,13]" in text]
        return max(float(jnp.finfo(name).eps) for name in [self.dtype, *inner])

    def _pointwise(self, z: Any, derivative: int | str) -> np.ndarray:
        z = np.asarray(z, np.float64)
        with precision(self.dtype):
            padded = np.ones((max(1, -(-z.size // CHUNK)), 1, CHUNK), jnp.dtype(self.dtype))
            padded.reshape(-1)[: z.size] = z.reshape(-1)
            program = self.program(derivative)
            results = [program(chunk) for chunk in padded]
            return np.concatenate(results, axis=None)[: z.size].astype(np.float64).reshape(z.shape)


@functools.lru_cache(maxsize=1024)
def _compiled(definition: "Definition", constants: Keywords, derivative: int | str) -> Callable[..., jax.Array]:
    def value(z: jax.Array, knobs: dict[str, Any]) -> jax.Array:
        return jnp.asarray(definition.function(z, **dict(constants), **knobs)).astype(z.dtype)

    def differentiated(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return jax.grad(lambda z, knobs: function(z, knobs).sum())

    if isinstance(derivative, str):
        in_knob = jax.grad(lambda knob, z, knobs: value(z, {**knobs, derivative: knob}).sum())
        each = jax.vmap(in_knob, (None, 0, None))
        return jax.jit(lambda z, knobs: each(knobs[derivative], z.reshape(-1, 1, 1), knobs).reshape(z.shape))
    function: Callable[..., jax.Array] = value
    for _ in range(derivative):
        function = differentiated(function)
    return jax.jit(function)
