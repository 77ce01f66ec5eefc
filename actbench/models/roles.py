"""Guesses from a traced forward pass the roles of the parameters that a model does not declare.

Names and shapes cannot tell an output layer from a hidden one, nor a stack of layers from one large layer. The
computation can: a hidden matrix is an operand of a product whose result goes on into a later layer's product.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

from actbench.models.rewriting import CONVOLUTION, PRODUCTS, RAGGED_PRODUCT, product_axes
from actbench.models.structure import Role

Axes = tuple[int | None, ...]
"""For each axis of a traced value, the axis of the parameter that it came from, counted back from the last, or None."""


@dataclass(frozen=True)
class _Origin:
    """Where a traced value came from."""

    sees_input: bool = False
    params: Mapping[str, Axes] = field(default_factory=dict)
    """The parameters that the value was computed from. Once the value depends on the model's input it is empty,
    unless the input has only picked whole matrices from a stack."""
    last_layers: frozenset[str] = frozenset()
    """The parameters of the latest matrix products on the way to the value."""


def guess_roles(jaxpr: core.Jaxpr, ranks: Mapping[str, int], paths: Sequence[str]) -> dict[str, Role]:
    """Return the role of each parameter in `ranks`.

    Args:
        jaxpr: A forward pass, whose last argument is the model's input.
        ranks: The number of axes of each parameter that may be a matrix, by its path.
        paths: The path of each of the other arguments.
    """
    walk = _walked(jaxpr, ranks, paths)
    return {path: walk.role(path) for path in ranks}


def bare_products(jaxpr: core.Jaxpr, ranks: Mapping[str, int], paths: Sequence[str]) -> list[tuple[int, str]]:
    """Return the terms that each product sums, and its named scopes, if it takes none of the parameters in `ranks`."""
    return _walked(jaxpr, ranks, paths).bare


def _walked(jaxpr: core.Jaxpr, ranks: Mapping[str, int], paths: Sequence[str]) -> "_Walk":
    origins = [_Origin(params={path: tuple(range(-ranks[path], 0))} if path in ranks else {}) for path in paths]
    walk = _Walk(ranks)
    walk.run(jaxpr, [*origins, _Origin(sees_input=True)])
    return walk


class _Walk:
    """Follows the parameters through a jaxpr, and into its loops and calls."""

    def __init__(self, ranks: Mapping[str, int]) -> None:
        self._ranks = ranks
        self._matrices: dict[str, Role] = {}
        self._feeding: set[str] = set()
        self._looked_up: set[str] = set()
        self._picked: set[str] = set()
        self._vectors: set[str] = set()
        self.bare: list[tuple[int, str]] = []

    def role(self, path: str) -> Role:
        if path in self._looked_up or (path in self._picked and path not in self._matrices):
            return Role("embedding")
        if path in self._matrices:
            return self._matrices[path]._replace(kind="hidden" if path in self._feeding else "head")
        return Role("vector" if path in self._vectors else "other")

    def run(self, jaxpr: Any, inputs: Sequence[_Origin]) -> list[_Origin]:
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            operands = [known.get(id(variable), _Origin()) for variable in equation.invars]
            known |= zip(map(id, equation.outvars), self._results(equation, operands), strict=True)
        return [known.get(id(variable), _Origin()) for variable in jaxpr.outvars]

    def _results(self, equation: Any, operands: list[_Origin]) -> list[_Origin]:
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in (*PRODUCTS, CONVOLUTION):
            return [self._product(equation, operands)]
        if name == "scan":
            return self._scan(equation, bodies[0], operands)
        if name == "gather" and operands[1].sees_input:
            return [self._look_up(equation, operands)]
        if name in ("add", "sub", "mul", "div"):
            self._note_vectors(equation, operands)
        arguments = operands[1:] if name == "cond" else operands
        if bodies and all((len(b.invars), len(b.outvars)) == (len(arguments), len(equation.outvars)) for b in bodies):
            return [_merged(each) for each in zip(*(self.run(body, arguments) for body in bodies), strict=True)]
        merged = _merged(operands)
        params = {path: _moved(equation, axes) for path, axes in merged.params.items()}
        return [_Origin(merged.sees_input, params, merged.last_layers)] * len(equation.outvars)

    def _look_up(self, equation: Any, operands: list[_Origin]) -> _Origin:
        """Note a table whose rows the input picks. What has whole matrices for rows may be a stack of experts."""
        numbers, result, params = equation.params["dimension_numbers"], equation.outvars[0].aval, {}
        for path, axes in operands[0].params.items():
            kept = [each for axis, each in enumerate(axes) if axis not in numbers.collapsed_slice_dims]
            if (
                len(kept) == len(numbers.offset_dims)
                and sum(result.shape[axis] > 1 for axis in numbers.offset_dims) > 1
            ):
                params[path] = tuple(map(dict(zip(numbers.offset_dims, kept, strict=True)).get, range(result.ndim)))
            (self._picked if path in params else self._looked_up).add(path)
        return _Origin(True, params, _merged(operands).last_layers)

    def _note_vectors(self, equation: Any, operands: list[_Origin]) -> None:
        """Note gains and biases. A gain multiplies the signal and keeps its shape, and a bias has one long axis."""
        for side in (side for side in (0, 1) if operands[1 - side].sees_input):
            shape, signal = equation.invars[side].aval.shape, equation.invars[1 - side].aval.shape
            is_gain = equation.primitive.name in ("mul", "div") and signal == equation.outvars[0].aval.shape
            if is_gain or sum(size > 1 for size in shape) <= 1:
                self._vectors.update(operands[side].params)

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
            for path, axes in operand.params.items():
                layer.add(path)
                if role := _as_matrix(equation, side, axes, self._ranks[path]):
                    is_routed = operand.sees_input or equation.primitive.name == RAGGED_PRODUCT
                    self._matrices.setdefault(path, role._replace(is_routed=is_routed))
        if layer:
            self._feeding |= merged.last_layers
        else:
            terms = math.prod(equation.invars[1].aval.shape[axis] for axis in product_axes(equation, 1).summed)
            self.bare.append((terms, str(equation.source_info.name_stack)))
        return _Origin(merged.sees_input, {}, frozenset(layer) or merged.last_layers)


def _merged(origins: Sequence[_Origin]) -> _Origin:
    if len(origins) == 1:
        return origins[0]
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


def _as_matrix(equation: Any, side: int, axes: Axes, rank: int) -> Role | None:
    """Return how a product uses a parameter. If its axes were lost, the last is taken for the outputs, as in Flax."""
    if not axes:
        stacked = equation.primitive.name == RAGGED_PRODUCT and rank > 2
        return Role.of_kernel("hidden", rank - 1 - stacked)
    summed, free = product_axes(equation, side)
    inputs, outputs = (tuple(sorted(a for axis in group if (a := axes[axis]) is not None)) for group in (summed, free))
    return Role("hidden", inputs, outputs) if inputs and outputs else None
