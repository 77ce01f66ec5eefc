"""A mixture of experts: a feed-forward layer in which each token meets the few experts that a router scores highest.

No token is dropped, so a token's output never depends on the other tokens of its batch.

Scores are a softmax of the router's float32 logits, or the arm's router function of them. Among equal scores the larger
logit wins. A chosen expert's weight is its score over the summed magnitudes of the chosen scores. With one active
expert the sum is over all experts, so that the router still learns.

Each layer adds `balance` times 1 + sum((E f - 1) P) to the training loss, over the E experts with loads f and mean
shares P of a token's scores. For positive scores that is the Switch Transformer's loss. It is taken over all devices,
but for each micro-batch apart, so `train.accumulate` changes it a little.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from actbench.activations import Activation
from actbench.errors import InputError
from actbench.models.init import Init, Wiring
from actbench.models.layers import Dense, Site, is_observed
from actbench.models.penalties import penalty
from actbench.models.tiles import Tiles, picked

BALANCE = 0.01
"""The usual weight of the balance loss (Fedus et al. 2022)."""
_LEAST_TOTAL = 1e-6
"""Scores are never divided by less than this, so a token whose scores are all 0 gets weights of 0."""


@dataclass(frozen=True)
class Mixture:
    """The arguments of `act.experts`."""

    width: int
    hidden: int
    experts: int
    active: int
    balance: float
    bias: bool
    scale: float

    def __post_init__(self) -> None:
        if not 1 <= self.active <= self.experts:
            raise InputError(
                f"active={self.active} must be from 1 to experts={self.experts}, since it is the number of experts "
                "that each token meets. Change one of them. The sites of a layer of experts are hidden and router."
            )
        if not 0 <= self.balance < math.inf:
            raise InputError(f"balance={self.balance} must be 0 or more, since it is the weight of the balance loss")

    @property
    def active_share(self) -> float:
        return self.active / self.experts


class Routing(NamedTuple):
    """The expert that each row belongs to. The axes of `chosen` are the first axes of the rows' array."""

    chosen: jax.Array
    experts: int

    @property
    def loads(self) -> jax.Array:
        """The share of all choices that fell on each expert."""
        return self._marks.mean(axis=0)

    def by_expert(self, values: jax.Array) -> jax.Array:
        """Sum values that have a row for each choice, into one vector with the channels of one expert after another."""
        return (self._marks.T @ values.reshape(self.chosen.size, -1).astype(jnp.float32)).ravel()

    @property
    def _marks(self) -> jax.Array:
        return jax.nn.one_hot(self.chosen.ravel(), self.experts, dtype=jnp.float32)


_routing = contextvars.ContextVar[Routing]("routing")


class RoutedSite(Site):
    """The site of all experts of a layer. Each expert has its own learned knobs, along their first axis."""

    def __init__(self, activation: Activation, knobs: Mapping[str, Any], mixture: Mixture) -> None:
        super().__init__(activation, knobs, mixture.hidden)
        self.mixture = mixture
        for name in activation.learned:
            knob = self.knobs[name]
            knob.set_value(jnp.broadcast_to(knob[...], (mixture.experts, *knob.shape)))

    @property
    def routing(self) -> Routing:
        """The routing of the call that is in progress, which an observer may read."""
        return _routing.get()

    def routed(self, routing: Routing, z: jax.Array, u: jax.Array | None) -> jax.Array:
        """Call the site on rows that belong to these experts."""
        token = _routing.set(routing)
        try:
            return self(z, u)
        finally:
            _routing.reset(token)

    def _at(self, z: jax.Array, u: jax.Array | None, knobs: dict[str, jax.Array]) -> jax.Array:
        activation, chosen = self.activation, self.routing.chosen
        own = {name: picked(knobs[name], chosen) for name in activation.learned}

        def of_expert(z: jax.Array, u: jax.Array | None, own: dict[str, jax.Array]) -> jax.Array:
            return activation(z, u, **knobs | own)

        mapped: Callable[..., jax.Array] = of_expert
        for _ in chosen.shape if own else ():
            mapped = jax.vmap(mapped)
        return mapped(z, u, own)


class RoutedDense(nnx.Module):
    """One projection of every expert: a kernel of shape (experts, inputs, outputs), and a bias for each expert."""

    def __init__(self, mixture: Mixture, init: Init, shape: tuple[int, int], wiring: Wiring, key: jax.Array) -> None:
        def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return init.weights(key, shape, wiring), init.bias(jax.random.fold_in(key, 1), shape, wiring)

        kernels, biases = jax.vmap(draw)(jax.random.split(key, mixture.experts))
        self.mixture = mixture
        self.kernel = nnx.Param(kernels)
        self.bias = nnx.Param(biases) if mixture.bias else nnx.data(None)

    def __call__(self, tiles: Tiles, x: jax.Array) -> jax.Array:
        y = tiles.times(x.astype(self.kernel.dtype), self.kernel[...])
        return y if self.bias is None else y + picked(self.bias[...], tiles.experts)[:, None]


class RoutedUnit(nnx.Module):
    """The first projection of every expert with its activation, as `Unit` is in a dense layer."""

    def __init__(self, gate: RoutedDense, site: RoutedSite, value: RoutedDense | None) -> None:
        self.gate = gate
        self.site = site
        self.value = nnx.data(value)

    def __call__(self, tiles: Tiles, routing: Routing, x: jax.Array) -> jax.Array:
        inputs = self.gate(tiles, x), None if self.value is None else self.value(tiles, x)
        if is_observed():  # A measurement must not count the rows that fill the tiles.
            return tiles.pack(self.site.routed(routing, *jax.tree.map(tiles.unpack, inputs)))
        return self.site.routed(routing._replace(chosen=tiles.experts), *inputs)


class Router(Dense):
    """A projection whose outputs are float32. In bfloat16 they would often tie."""

    def product(self, x: jax.Array) -> jax.Array:
        return jnp.dot(x, self.kernel[...], preferred_element_type=jnp.float32)


class Experts(nnx.Module):
    """A mixture of experts from (..., width) to (..., width). `route` says how they are chosen and weighted."""

    def __init__(self, site: RoutedSite, score: Site | None, init: Init, router_init: Init, key: jax.Array) -> None:
        """`score` is the arm's function at the router site. Without one, the scores are a softmax."""
        self.mixture = mixture = site.mixture
        keys, width, hidden = jax.random.split(key, 4), mixture.width, mixture.hidden
        up = functools.partial(RoutedDense, mixture, init, (width, hidden), Wiring(None, True))
        self.router = Router((width, mixture.experts), router_init, Wiring(None, False), keys[0], False)
        self.score = nnx.data(score)
        self.up = RoutedUnit(up(keys[1]), site, up(keys[2]) if site.activation.gated else None)
        self.down = RoutedDense(mixture, init, (hidden, width), Wiring(hidden, False, mixture.scale), keys[3])

    def __call__(self, x: jax.Array) -> jax.Array:
        mixture, tokens_TxD = self.mixture, x.reshape(-1, x.shape[-1])
        logits_TxE = self.router(tokens_TxD)
        scores_TxE = jax.nn.softmax(logits_TxE) if self.score is None else self.score(logits_TxE)
        routing, weights_TxK = route(logits_TxE, scores_TxE, mixture.active)
        if mixture.balance:
            penalty("balance", mixture.balance * imbalance(routing, scores_TxE))
        tiles = Tiles.of(routing.chosen, mixture.experts)
        packed = tiles.pack(jnp.repeat(tokens_TxD[:, None], mixture.active, axis=1))
        outputs_TxKxD = tiles.unpack(self.down(tiles, self.up(tiles, routing, packed)))
        return (outputs_TxKxD * weights_TxK[..., None]).sum(axis=1).astype(outputs_TxKxD.dtype).reshape(x.shape)


def route(logits_TxE: jax.Array, scores_TxE: jax.Array, active: int) -> tuple[Routing, jax.Array]:
    """Choose each token's experts, and return their weights of shape (tokens, active).

    The highest scores are chosen. Among equal scores, such as a rectifier's zeros, the larger logit wins. A weight is
    a score over the summed magnitudes of the chosen scores, as in Mixtral. A single expert's would always be 1 and
    teach the router nothing, so it is taken over those of all experts, as in the Switch Transformer.
    """
    experts = scores_TxE.shape[1]
    # A score that is not a number is chosen first, so that the run diverges and is not routed by chance.
    keys = [jnp.where(jnp.isnan(key), jnp.inf, jax.lax.stop_gradient(key)) for key in (scores_TxE, logits_TxE)]
    choices, scores = [], []
    for _ in range(active):
        choices.append(_best(*keys))
        is_chosen = jax.nn.one_hot(choices[-1], experts, dtype=bool)
        scores.append(jnp.where(is_chosen, scores_TxE, 0).sum(axis=1))
        keys = [jnp.where(is_chosen, -jnp.inf, key) for key in keys]
    scores_TxK = jnp.stack(scores, axis=1)
    return Routing(jnp.stack(choices, axis=1), experts), scores_TxK / _total(scores_TxK if active > 1 else scores_TxE)


def _best(scores: jax.Array, logits: jax.Array) -> jax.Array:
    """Return the index of each row's highest score, or among equal ones that of the largest logit.

    It is one reduction because XLA may compute the scores anew in each kernel, and need not round them alike.
    """

    def better(a: Any, b: Any) -> Any:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & ((a[1] > b[1]) | ((a[1] == b[1]) & (a[2] < b[2]))))
        return tuple(jnp.where(wins, ours, theirs) for ours, theirs in zip(a, b, strict=True))

    indices, least = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1), np.float32(-np.inf)
    return jax.lax.reduce((scores, logits, indices), (least, least, np.int32(0)), better, [1])[2]


def imbalance(routing: Routing, scores_TxE: jax.Array) -> jax.Array:
    """Return the balance loss of Fedus et al. (2022), which is 1 if the loads are even.

    For positive scores it is E Σ f_e P_e, over the E experts' loads f and their mean shares P of a token's scores. It
    is written about the even load, so that a router gains nothing by making all its scores 0 or negative.
    """
    shares = (scores_TxE / _total(scores_TxE)).mean(axis=0)
    return 1 + ((routing.experts * routing.loads - 1) * shares).sum()


def _total(scores: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(scores).sum(axis=1, keepdims=True), _LEAST_TOTAL)
