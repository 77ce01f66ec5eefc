"""The places in a model where the activation under study is applied."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.activations import Activation
from actbench.errors import InputError
from actbench.models.kernels import lean

SITE_SCOPE = "actbench_site"
"""Names a site's operations in a jaxpr."""


class Visit(NamedTuple):
    """One call of a site, as an observer sees it."""

    site: "Site"
    u: jax.Array | None
    """A gated unit's second projection."""


Observer = Callable[[Visit, jax.Array], jax.Array]
"""Is called with each visit and the site's input or output, and returns the array that the model goes on with."""
Side = Literal["input", "output"]

_observer = contextvars.ContextVar[tuple[Observer, Side] | None]("observer", default=None)


@contextlib.contextmanager
def observing(observer: Observer, side: Side = "input") -> Iterator[None]:
    """Show that side of every site that this thread calls to the observer, in the order of the calls."""
    token = _observer.set((observer, side))
    try:
        yield
    finally:
        _observer.reset(token)


class FixedKnob(nnx.Variable):
    """A knob's value. It is state and not a constant, so that one compiled program serves every value."""


class LearnedKnob(nnx.Param):
    """The unconstrained number behind a learned knob."""


class _Static:
    """Holds an activation in a graph definition, which hashes what it holds."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.activation == other.activation

    def __hash__(self) -> int:
        return hash(self.activation.definition.name)

    def __repr__(self) -> str:
        return self.activation.definition.name


class Site(nnx.Module):
    """The activation with this site's own knobs. Channels are the last axis."""

    def __init__(self, activation: Activation, knobs: Mapping[str, Any], channels: int) -> None:
        self.static = _Static(activation)
        self.channels = channels
        variables: dict[str, nnx.Variable] = {}
        for name, value in knobs.items():
            start = jnp.asarray(value, jnp.float32)
            if name in activation.learned:
                raw = activation.definition.knobs[name].unconstrain(start)
                variables[name] = LearnedKnob(jnp.full(channels if activation.per_channel else (), raw))
            else:
                variables[name] = FixedKnob(start)
        self.knobs = nnx.data(variables)

    @property
    def activation(self) -> Activation:
        return self.static.activation

    def knob_values(self) -> dict[str, jax.Array]:
        """The knobs that are state, as the activation takes them."""
        ranges = self.activation.definition.knobs
        return {
            name: ranges[name].constrain(knob[...]) if name in self.activation.learned else knob[...]
            for name, knob in self.knobs.items()
        }

    def function(self, z: jax.Array, u: jax.Array | None = None) -> jax.Array:
        """Apply the activation at this site's knobs, unobserved. Without `u`, a gated unit gives its gate."""
        return self.activation(z, u, **self.knob_values())

    def __call__(self, z: jax.Array, u: jax.Array | None = None) -> jax.Array:
        activation = self.activation
        if z.shape[-1:] != (self.channels,) and (activation.per_channel or activation.definition.kind == "vector"):
            raise InputError(
                f"act({self.channels}) got an input of shape {z.shape}. Give it the size of the last axis."
            )
        z = self._observed("input", z, u)
        with jax.named_scope(SITE_SCOPE):
            outputs = lean(lambda z, u, knobs: activation(z, u, **knobs), z, u, self.knob_values())
        return self._observed("output", outputs, u)

    def _observed(self, side: Side, array: jax.Array, u: jax.Array | None) -> jax.Array:
        observer, watched = _observer.get() or (None, None)
        return observer(Visit(self, u), array) if observer and watched == side else array


class Unit(nnx.Module):
    """A projection and its activation: f(gate(x)), or f(gate(x), value(x)) if the activation is gated."""

    def __init__(self, gate: nnx.Module, site: Site, value: nnx.Module | None) -> None:
        self.gate = gate
        self.site = site
        self.value = nnx.data(value)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.site(self.gate(x), None if self.value is None else self.value(x))
