"""`act`: what every model, built in or not, makes its sites from."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from actbench.activations import Activation
from actbench.errors import InputError
from actbench.models.init import Init
from actbench.models.layers import AlphaDropout, Dense, Identity
from actbench.models.sites import Site, Unit


class Act:
    """Makes the layers that depend on the arm.

    Each layer takes exactly one key from `rngs`, whatever the arm, so the draws of later layers never shift.

    `activated` says whether a layer's input is an activation's output, which decides the scale of its weights. Left
    out, it is true once a site has been made: right for a plain stack that is built from input to output.
    """

    def __init__(self, activation: Activation, knobs: Mapping[str, Any], init: Init, rngs: nnx.Rngs) -> None:
        self._activation = activation
        self._knobs = knobs
        self._init = init
        self._rngs = rngs
        self._sites = 0

    def __call__(self, channels: int) -> Site:
        """A bare site."""
        if self._activation.gated:
            raise InputError("a bare site, act(n), cannot hold a gated activation. Use act.dense or act.conv.")
        return self._site(channels)

    def dense(self, n_in: int, n_out: int, *, bias: bool = True, activated: bool | None = None) -> Unit:
        """A projection and its activation, gated or not."""
        key = self._rngs.params()
        gate = self._dense(n_in, n_out, key, bias, activated)
        value = (
            self._dense(n_in, n_out, jax.random.fold_in(key, 2), bias, activated) if self._activation.gated else None
        )
        return Unit(gate, self._site(n_out), value)

    def linear(self, n_in: int, n_out: int, *, bias: bool = True, activated: bool | None = None) -> Dense:
        """A projection with no activation, such as an output layer, under the study's initialisation."""
        return self._dense(n_in, n_out, self._rngs.params(), bias, activated)

    def dropout(self, rate: float) -> nnx.Module:
        """Dropout of the kind that suits the activation."""
        if not rate:
            return Identity()
        if self._activation.definition.recipe.alpha_dropout:
            return AlphaDropout(rate, self._rngs)
        return nnx.Dropout(rate, rngs=self._rngs)

    def _dense(self, n_in: int, n_out: int, key: jax.Array, bias: bool, activated: bool | None) -> Dense:
        return Dense(
            n_in, n_out, self._init, key, bias=bias, activated=self._sites > 0 if activated is None else activated
        )

    def _site(self, channels: int) -> Site:
        self._sites += 1
        return Site(self._activation, self._knobs, channels)
