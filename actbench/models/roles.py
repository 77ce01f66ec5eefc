"""Which parameters are hidden matrices, for Muon, and which are gains and biases, for weight decay.

The layers of `act` and of Flax know their roles, so a model that declares its head is taken at its word, and only a
bare array in it is followed through the traced program. In a model that declares no head, every array is: names and
shapes cannot tell the output layer from a hidden one. There, a hidden matrix is an operand of a matrix product or a
convolution whose result goes on into a later layer's product.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend import core

from actbench.models.network import Leaf, Network
from actbench.models.rewriting import CONVOLUTION
from actbench.models.structure import Role

Axes = tuple[int | None, ...]
"""For each axis of a traced value, the axis of the parameter that it came from, or None."""


class MatrixAxes(NamedTuple):
    """The axes over which an array is used as a matrix. Any other axis numbers separate matrices, as in a stack."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class _Origin:
    """Where a traced value came from."""

    sees_input: bool = False
    params: Mapping[str, Axes] = field(default_factory=dict)
    """The parameters that the value was computed from. It is empty once the value depends on the model's input."""
    last_layers: frozenset[str] = frozenset()
    """The parameters of the latest matrix products on the way to the value."""


def hidden_matrices(network: Network) -> dict[str, MatrixAxes]:
    """Return, by path, the matrices that are neither an embedding nor the head. Muon updates these."""
    declared, undeclared = _declared(network)
    found = {}
    for leaf, role in declared:
        if role.kind == "hidden":
            axes = tuple(range(len(leaf.shape)))[-role.inputs - role.outputs :]
            found[leaf.path] = MatrixAxes(axes[: role.inputs], axes[role.inputs :])
    if undeclared:
        walk = _walked(network)
        found |= {
            path: walk.matrices[path] for path in undeclared & walk.matrices.keys() & walk.feeding - walk.looked_up
        }
    return found


def used_as_vectors(network: Network) -> set[str]:
    """Return the paths of the gains and biases that have several axes and are not named `scale` or `bias`.

    A stack of a user's own norms has such gains. Weight decay spares them, as it does any other gain.
    """
    _, undeclared = _declared(network)
    if not undeclared:
        return set()
    walk = _walked(network)
    return undeclared & walk.vectors - walk.matrices.keys() - walk.looked_up


def _declared(network: Network) -> tuple[list[tuple[Leaf, Role]], set[str]]:
    """Divide the parameters with several axes into those whose role is declared and the paths of all others."""
    roles = network.structure.roles if network.structure.has_head else {}
    leaves = [leaf for leaf in network.leaves if leaf.trained and leaf.decays]
    declared = [(leaf, roles[leaf.path]) for leaf in leaves if leaf.path in roles]
    return declared, {leaf.path for leaf in leaves} - roles.keys()


def _walked(network: Network) -> "_Walk":
    weights = network.abstract_weights()
    leaves = jax.tree.leaves(network.map_params(lambda leaf: leaf))
    traced = jax.make_jaxpr(lambda *args: network.apply(*args)[0])(weights, network.model_config.inputs(2))
    origins = [_Origin(params={leaf.path: tuple(range(len(leaf.shape)))}) for leaf in leaves]
    origins += [_Origin()] * len(jax.tree.leaves(weights.state)) + [_Origin(sees_input=True)]
    walk = _Walk({leaf.path: len(leaf.shape) for leaf in leaves if leaf.decays})
    walk.run(traced.jaxpr, origins)
    return walk


class _Walk:
    """Follows the parameters through a jaxpr, and into its loops and calls."""

    def __init__(self, ranks: Mapping[str, int]) -> None:
        self._ranks = ranks
        self.matrices: dict[str, MatrixAxes] = {}
        self.feeding: set[str] = set()
        self.looked_up: set[str] = set()
        self.vectors: set[str] = set()

    def run(self, jaxpr: Any, inputs: Sequence[_Origin]) -> list[_Origin]:
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            operands = [known.get(id(variable), _Origin()) for variable in equation.invars]
            known |= zip(map(id, equation.outvars), self._results(equation, operands), strict=True)
        return [known.get(id(variable), _Origin()) for variable in jaxpr.outvars]

    def _results(self, equation: Any, operands: list[_Origin]) -> list[_Origin]:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in ("dot_general", CONVOLUTION):
            return [self._product(equation, operands)]
        if name == "scan":
            return self._scan(equation, bodies[0], operands)
        if name == "gather" and operands[1].sees_input:
            self.looked_up.update(operands[0].params)
        if name in ("add", "sub", "mul", "div"):
            self._note_vectors(equation, operands)
        arguments = operands[1:] if name == "cond" else operands
        if bodies and all((len(b.invars), len(b.outvars)) == (len(arguments), len(equation.outvars)) for b in bodies):
            return [_merged(each) for each in zip(*(self.run(body, arguments) for body in bodies), strict=True)]
        merged = _merged(operands)
        params = {path: _moved(equation, axes) for path, axes in merged.params.items()}
        return [_Origin(merged.sees_input, params, merged.last_layers)] * len(equation.outvars)

    def _note_vectors(self, equation: Any, operands: list[_Origin]) -> None:
        """Note gains and biases. A gain multiplies the signal and keeps its shape, and a bias has one long axis."""
        for side in (side for side in (0, 1) if operands[1 - side].sees_input):
            shape, signal = equation.invars[side].aval.shape, equation.invars[1 - side].aval.shape
            is_gain = equation.primitive.name in ("mul", "div") and signal == equation.outvars[0].aval.shape
            if is_gain or sum(size > 1 for size in shape) <= 1:
                self.vectors.update(operands[side].params)

    def _scan(self, equation: Any, body: Any, operands: list[_Origin]) -> list[_Origin]:
        """Walk the loop's body twice, so that a layer which feeds the next trip counts as hidden."""
        scanned = [outer.aval.ndim > inner.aval.ndim for outer, inner in zip(equation.invars, body.invars, strict=True)]
        inputs = [
            _Origin(each.sees_input, {path: axes[1:] for path, axes in each.params.items()}, each.last_layers)
            if sliced
            else each
            for each, sliced in zip(operands, scanned, strict=True)
        ]
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, body.outvars, strict=True))
        end = scanned.count(False)
        first = self.run(body, inputs)
        inputs[end - carried : end] = map(_merged, zip(inputs[end - carried : end], first, strict=False))
        return self.run(body, inputs)

    def _product(self, equation: Any, operands: list[_Origin]) -> _Origin:
        merged, layer = _merged(operands), set()
        for side, operand in enumerate(operands[:2]):
            for path in operand.params.keys() & self._ranks.keys():
                layer.add(path)
                if axes := _matrix_axes(equation, side, operand.params[path], self._ranks[path]):
                    self.matrices.setdefault(path, axes)
        if layer:
            self.feeding |= merged.last_layers
        return _Origin(merged.sees_input, {}, frozenset(layer) or merged.last_layers)


def _merged(origins: Sequence[_Origin]) -> _Origin:
    sees_input = any(origin.sees_input for origin in origins)
    params = {} if sees_input else {path: axes for origin in origins for path, axes in origin.params.items()}
    return _Origin(sees_input, params, frozenset().union(*(origin.last_layers for origin in origins)))


def _moved(equation: Any, axes: Axes) -> Axes:
    """Return the axes after an operation, or an empty tuple if a reshape or another change of rank loses them."""
    name, rank = equation.primitive.name, len(getattr(equation.outvars[0].aval, "shape", ()))
    if axes and name == "transpose":
        return tuple(axes[axis] for axis in equation.params["permutation"])
    if name == "squeeze":
        return tuple(each for axis, each in enumerate(axes) if axis not in equation.params["dimensions"])
    if axes and name == "broadcast_in_dim":
        return tuple(map(dict(zip(equation.params["broadcast_dimensions"], axes, strict=True)).get, range(rank)))
    return axes if len(axes) == rank and name != "reshape" else ()


def _matrix_axes(equation: Any, side: int, axes: Axes, rank: int) -> MatrixAxes | None:
    """Return how a product uses a parameter. If its axes were lost, the last is taken for the outputs, as in Flax."""
    if not axes:
        return MatrixAxes(tuple(range(rank - 1)), (rank - 1,))
    if equation.primitive.name == CONVOLUTION:
        out, *summed = equation.params["dimension_numbers"][side]
        free = [out]
    else:
        summed, batch = (pair[side] for pair in equation.params["dimension_numbers"])
        free = [axis for axis in range(len(axes)) if axis not in (*summed, *batch)]
    inputs, outputs = (tuple(sorted(a for axis in group if (a := axes[axis]) is not None)) for group in (summed, free))
    return MatrixAxes(inputs, outputs) if inputs and outputs else None
