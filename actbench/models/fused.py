"""Finds the matrices that hold several projections side by side, as one matrix for Q, K and V does.

A matrix is fused if the model cuts its outputs apart and uses the pieces separately. So each output of a matrix gets a
number, and the numbers are followed through the traced forward pass until something consumes them. Pieces that are
joined again first, as the halves of a head are after rotary positions, are one projection.
"""

import collections
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from scipy.cluster.hierarchy import DisjointSet

from actbench.models.rewriting import CONVOLUTION, PRODUCTS, in_site, product_axes
from actbench.models.structure import Role

Projections = tuple[tuple[int, ...], ...]
"""The outputs that belong to each projection of a matrix. Its output axes are flattened to number them."""

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "select_n", "logistic", "tanh", "convert_element_type"),
    *("copy", "name", "sharding_constraint", "reshard", "reduce_precision"),
}


class _Outputs(NamedTuple):
    """The outputs of one matrix that a traced value holds."""

    pieces: frozenset[frozenset[int]]
    numbers: np.ndarray | None = None
    """The output in each element, with size 1 along the axes where that is constant. None once pieces have mixed."""
    is_weight: bool = False
    """Whether the value is still the matrix, and not yet a product with it."""

    @classmethod
    def at(cls, numbers: np.ndarray, is_weight: bool = False) -> "_Outputs":
        return cls(frozenset([frozenset(numbers.ravel().tolist())]), numbers, is_weight)


_Held = dict[str, _Outputs]
"""What a traced value holds of each matrix, by the matrix's path."""


def find_projections(jaxpr: core.Jaxpr, roles: Mapping[str, Role], paths: Sequence[str]) -> dict[str, Projections]:
    """Return the projections of each hidden matrix that has several.

    Args:
        jaxpr: A forward pass, whose last argument is the model's input.
        roles: The roles of the parameters, by their paths.
        paths: The path of each of the other arguments.
    """
    inputs: list[_Held] = [{} for _ in jaxpr.invars]
    for path, variable, held in zip(paths, jaxpr.invars, inputs, strict=False):
        if (role := roles.get(path)) and role.kind == "hidden":
            shape = getattr(variable.aval, "shape", ())
            sizes = [size if axis in role.outputs else 1 for axis, size in enumerate(shape, -len(shape))]
            held[path] = _Outputs.at(np.arange(math.prod(sizes)).reshape(sizes), is_weight=True)
    walk = _Walk()
    walk.consume(walk.run(jaxpr, inputs))
    found = {path: _grouped(walk.used[path], each.numbers) for held in inputs for path, each in held.items()}
    return {path: groups for path, groups in found.items() if groups}


def _grouped(used: set[frozenset[int]], numbers: Any) -> Projections:
    """Merge the pieces that overlap. Returns nothing unless that leaves several, which are not all single outputs."""
    if len(used) < 2:
        return ()
    sets = DisjointSet(set().union(*used))
    for piece in used:
        for first, second in itertools.pairwise(piece):
            sets.merge(first, second)
    if sets.n_subsets in (1, len(sets)):
        return ()
    unused = set(range(numbers.size)).difference(sets)
    return tuple(sorted(tuple(sorted(group)) for group in (*sets.subsets(), unused) if group))


class _Walk:
    """Follows the outputs of the matrices through a jaxpr, and notes in `used` the pieces that are consumed."""

    def __init__(self) -> None:
        self.used: dict[str, set[frozenset[int]]] = collections.defaultdict(set)

    def consume(self, values: Iterable[_Held]) -> None:
        for held in values:
            for path, outputs in held.items():
                self.used[path] |= outputs.pieces

    def run(self, jaxpr: Any, inputs: Sequence[_Held]) -> list[_Held]:
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            operands = [known.get(id(variable), {}) for variable in equation.invars]
            if any(operands):
                # What an activation does with its input must not count, or the arms would differ in their optimiser.
                results = None if in_site(equation) else self._results(equation, operands)
                if results is None:
                    self.consume(operands)
                known |= zip(map(id, equation.outvars), results or (), strict=False)
        return [known.get(id(variable), {}) for variable in jaxpr.outvars]

    def _results(self, equation: Any, operands: list[_Held]) -> list[_Held] | None:
        """Return what each result of the equation holds, or None if the equation consumes its operands."""
        name, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in (*PRODUCTS, CONVOLUTION):
            return [self._product(equation, operands)]
        if name in _ELEMENTWISE:
            return [_mixed(operands)]
        if name in ("concatenate", "stack"):
            return [_joined(operands)]
        if name == "scan":
            body: Any = bodies[0]
            pairs = zip(operands, equation.invars, body.invars, strict=True)
            inputs = [self._row(held) if outer.aval.ndim > inner.aval.ndim else held for held, outer, inner in pairs]
            self.consume(self.run(body, inputs))
            return []
        arguments = operands[1:] if name == "cond" else operands
        if bodies and all((len(b.invars), len(b.outvars)) == (len(arguments), len(equation.outvars)) for b in bodies):
            return [_mixed(each) for each in zip(*(self.run(body, arguments) for body in bodies), strict=True)]
        results: list[_Held] = [{} for _ in equation.outvars]
        for path, outputs in operands[0].items():
            if outputs.numbers is None or (moved := _moved(equation, outputs.numbers)) is None:
                self.consume([{path: outputs}])
                continue
            for result, numbers in zip(results, moved, strict=True):
                result[path] = _Outputs.at(numbers, outputs.is_weight)
        self.consume(operands[1:])
        return results

    def _row(self, held: _Held) -> _Held:
        """Return what one trip of a loop gets of a value that the loop scans."""
        return {
            path: each._replace(
                numbers=each.numbers[0] if each.numbers is not None and len(each.numbers) == 1 else None
            )
            for path, each in held.items()
        }

    def _product(self, equation: Any, operands: list[_Held]) -> _Held:
        """A product with a matrix has that matrix's outputs along its own axes. It consumes all else."""
        result, rank = {}, equation.outvars[0].aval.ndim
        for side, held in enumerate(operands[:2]):
            free = product_axes(equation, side).free
            if equation.primitive.name == CONVOLUTION:
                first = equation.params["dimension_numbers"].out_spec[side]
            else:
                first = rank - len(free) - (0 if side else len(product_axes(equation, 1).free))
            for path, outputs in held.items():
                numbers = outputs.numbers if outputs.is_weight else None
                if numbers is not None and math.prod(sizes := [numbers.shape[axis] for axis in free]) == numbers.size:
                    shape = *[1] * first, *sizes, *[1] * (rank - first - len(sizes))
                    result[path] = _Outputs(outputs.pieces, numbers.reshape(shape))
                else:
                    self.consume([{path: outputs}])
        return result


def _by_path(operands: Sequence[_Held]) -> dict[str, list[_Outputs]]:
    paths = dict.fromkeys(path for held in operands for path in held)
    return {path: [held[path] for held in operands if path in held] for path in paths}


def _mixed(operands: Sequence[_Held]) -> _Held:
    """Return what an elementwise function of these values holds."""
    return {
        path: first
        if all(each.pieces == first.pieces and np.array_equal(each.numbers, first.numbers) for each in rest)  # type: ignore[arg-type]
        else _Outputs(first.pieces.union(*(each.pieces for each in rest)))
        for path, (first, *rest) in _by_path(operands).items()
    }


def _joined(operands: Sequence[_Held]) -> _Held:
    """Return what a concatenation holds. Pieces of one matrix in several of its operands become one piece."""
    found = {}
    for path, held in _by_path(operands).items():
        pieces = frozenset().union(*(each.pieces for each in held))
        found[path] = _Outputs(frozenset([frozenset().union(*pieces)]) if held[1:] else pieces)
    return found


def _moved(equation: Any, numbers: np.ndarray) -> list[np.ndarray] | None:
    """Apply an operation that only moves or cuts elements to their numbers. Returns None for any other operation."""
    params, shape, new = equation.params, equation.invars[0].aval.shape, [v.aval.shape for v in equation.outvars]
    if numbers.ndim != len(shape):  # A single output was broadcast.
        return None
    match equation.primitive.name:
        case "transpose":
            return [numbers.transpose(params["permutation"])]
        case "reshape" | "squeeze" if not params.get("dimensions") or equation.primitive.name == "squeeze":
            return [_reshaped(numbers, shape, new[0])]
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], numbers.shape, strict=True))
            return [numbers.reshape([sizes.get(axis, 1) for axis in range(len(new[0]))])]
        case "slice":
            cuts = map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape))
            return [
                numbers[tuple(cut if size > 1 else slice(1) for cut, size in zip(cuts, numbers.shape, strict=True))]
            ]
        case "split" | "unstack":
            axis = params["axis"]
            ends = list(itertools.accumulate(params.get("sizes", [1] * len(new))))[:-1]
            parts = np.split(numbers, ends, axis) if numbers.shape[axis] > 1 else [numbers] * len(new)
            return parts if "sizes" in params else [part.squeeze(axis) for part in parts]
        case "gather" if not any(numbers.shape[axis] > 1 for axis in params["dimension_numbers"].start_index_map):
            # Whole rows or matrices are picked, as when tokens are sent to experts.
            axes = params["dimension_numbers"]
            dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
            kept = [size for axis, size in enumerate(numbers.shape) if axis not in dropped]
            sizes = dict(zip(axes.offset_dims, kept, strict=True))
            if math.prod(kept) == numbers.size and all(size in (1, new[0][axis]) for axis, size in sizes.items()):
                return [numbers.reshape([sizes.get(axis, 1) for axis in range(len(new[0]))])]
    return None


def _reshaped(numbers: np.ndarray, old: Sequence[int], new: Sequence[int]) -> np.ndarray:
    """Reshape the numbers of an array. Only the axes that the reshape mixes with outputs are written out in full."""
    old_ends, new_ends = (list(itertools.accumulate(shape, operator.mul)) for shape in (old, new))
    cuts = sorted({1, *set(old_ends) & set(new_ends)})
    old_runs, new_runs = (np.searchsorted(cuts, ends) for ends in (old_ends, new_ends))
    varying = old_runs[np.array(numbers.shape) > 1]
    before, after = (np.where(np.isin(runs, varying), shape, 1) for runs, shape in ((old_runs, old), (new_runs, new)))
    return np.broadcast_to(numbers, before.tolist()).reshape(after.tolist())
