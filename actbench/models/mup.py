"""The maximal update parametrisation, muP (Yang et al. 2022, "Tensor Programs V").

Everything follows from comparing a model's shapes with those of its base model. An array's inputs and outputs are m_in
and m_out times as many as there, and a vector or a table has only outputs. In the form of the paper's Table 3, each
array's initial weights and rate take the place of a multiplier, so the forward pass stays as the model wrote it.

Two products have no array of their own to carry a factor: the scores of attention, and the logits of a tied embedding.
Their layers get a multiplier, as in the paper's Table 8.

- A hidden matrix starts at 1/sqrt(m_in) of the base's deviation, and its rate is scaled by 1/m_in under AdamW and by
  m_out/m_in under SGD.
- A first layer, an embedding, a bias, a gain and a learned knob start as at the base. Their rate is the base's under
  AdamW, and m_out times that under SGD.
- A head and a router have 1/m_in of the base's deviation and rate.

A weight loses the same share to decay in a step at every width, and Adam's epsilon is divided by m_out. Each array's
gradient counts sqrt(m_out/m_in) times in the clipped norm. The paper has no rule for Muon, so there a matrix's rate
makes its update's spectral norm go as sqrt(m_out/m_in).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from actbench.errors import InputError
from actbench.models.layers import Attend, Embedding
from actbench.models.roles import bare_products

Network = Any
"""A `network.Network`. That module imports this one."""
_MATRICES = ("hidden", "head")
_MOST_ERRORS = 5
"""A measured scale within this many standard errors of the expected one is taken to be that one."""


class Growth(NamedTuple):
    """How many times as many inputs and outputs an array has as in the base model."""

    inputs: float
    outputs: float

    @property
    def initial_size(self) -> float:
        """The size of its initial entries over the base model's: a variance of 1/fan-in, or 1/fan-in² in a readout."""
        return 1 / self.inputs if self.outputs == 1 else self.inputs**-0.5


class Mup:
    """What muP changes in one model. Making one refuses a model that it cannot scale.

    Args:
        written: The model at its written widths. An arm whose budget changed its width is scaled as that model is.
        base: The base model. Neither of the two is itself under muP.

    Attributes:
        growth: The growth of each trained array, by its path.
        multipliers: The factor of each layer that takes one, by its path.
    """

    def __init__(self, written: Network, base: Network) -> None:
        self._written, self._base = written, base
        ours, theirs = ({leaf.path: leaf.shape for leaf in each.leaves if leaf.trained} for each in (written, base))
        if others := sorted(ours.keys() ^ theirs.keys()):
            raise InputError(
                f"muP compares it with its base model, and only one of the two has {others[0]}. An argument that "
                "counts layers needs `depth`, `layers` or `blocks` in its name, or it is taken for a width."
            )
        self.growth = {path: self._growth(path, shape, theirs[path]) for path, shape in ours.items()}
        layers, in_base = (_layers(each.model_config.abstract_model[0]) for each in (written, base))
        self.multipliers = {path: _multiplier(layer, in_base[path]) for path, layer in layers.items()}
        if written.model_config.model.family.source:
            self._check_products({layer.scope for layer in layers.values()})

    def multiply(self, module: nnx.Module) -> None:
        """Give the module's layers their multipliers."""
        for path, layer in _layers(module).items():
            layer.multiplier = self.multipliers[path]

    def initial(self, arrays: Mapping[str, Any], key: jax.Array, hyperparameters: Any) -> dict[str, Any]:
        """Rescale a model's drawn arrays, so that each has its `initial_size` against the base model's.

        The built-in rules draw matrices and tables with a variance of 1/fan-in. How any other array's size depends on
        the width is measured, by drawing it at both widths. XLA drops the draws that are not used.
        """
        ours, theirs = (each.named(each.init(key, hyperparameters)) for each in (self._written, self._base))
        is_own, rescaled = self._written.model_config.model.family.source, dict(arrays)
        for path, growth in self.growth.items():
            role = self._written.roles.get(path)
            drawn: Any = _rms_ratio(ours[path], theirs[path])
            if role and role.kind in (*_MATRICES, "embedding"):
                usual = (growth.inputs if role.kind in _MATRICES else growth.outputs) ** -0.5
                is_usual = jnp.abs(jnp.log(drawn / usual)) < _MOST_ERRORS / math.sqrt(theirs[path].size)
                drawn = jnp.where(is_usual, usual, drawn) if is_own else usual
            rescaled[path] = arrays[path] * (growth.initial_size / drawn)
        return rescaled

    def _growth(self, path: str, shape: tuple[int, ...], in_base: tuple[int, ...]) -> Growth:
        ratios = [ours / theirs for ours, theirs in zip(shape, in_base, strict=True)]
        role = self._written.roles.get(path)
        if role and role.kind in _MATRICES:
            return Growth(*(math.prod(ratios[axis] for axis in axes) for axes in (role.inputs, role.outputs)))
        if role and role.kind == "other" and sum(ratio != 1 for ratio in ratios) > 1:
            raise InputError(
                f"muP cannot scale {path}: two of its axes grow with the width, and no matrix product shows which "
                "are its inputs. Make it with act.linear, or choose another init."
            )
        return Growth(1, math.prod(ratios))

    def _check_products(self, scopes: set[str]) -> None:
        """Refuse a product that sums over a growing axis, and that neither a matrix nor a multiplier scales."""
        matrices = {path for path, role in self._written.roles.items() if role.kind in _MATRICES}
        ranks = {leaf.path: len(leaf.shape) for leaf in self._written.leaves if leaf.path in matrices}

        def lengths(network: Network) -> list[int]:
            jaxpr, paths = network.traced_forward
            found = bare_products(jaxpr, ranks, paths)
            return [terms for terms, names in found if not any(scope in names for scope in scopes)]

        ours, theirs = lengths(self._written), lengths(self._base)
        if ours != theirs if len(ours) == len(theirs) else set(ours) != set(theirs):
            raise InputError(
                "muP cannot scale one of its products, which sums over the width and has no matrix of its own. In NNX, "
                "make attention with act.attention(head_width), and a tied output layer with act.embedding. Or keep "
                "the heads as wide as in the base model, and the output layer untied."
            )


def _layers(module: nnx.Module) -> dict[str, Attend | Embedding]:
    found = nnx.iter_modules(module)
    return {"/".join(map(str, path)): layer for path, layer in found if isinstance(layer, Attend | Embedding)}


def _multiplier(layer: Any, in_base: Any) -> float:
    """Return the factor with which scores or logits go as 1/width. Scores are already divided by the root of theirs."""
    if isinstance(layer, Attend):
        return math.sqrt(in_base.head_width / layer.head_width)
    return in_base.table.shape[-1] / layer.table.shape[-1]


def _rms_ratio(array: jax.Array, other: jax.Array) -> jax.Array:
    """Return the ratio of two arrays' root mean squares, or 1 if either is all zeros."""
    first, second = (jnp.square(each).mean() for each in (array, other))
    return jnp.where((first > 0) & (second > 0), jnp.sqrt(first / second), 1)
