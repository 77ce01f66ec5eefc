"""Compares a translation with its original in float32: the values, and the gradients of the inputs and parameters.

The cases are batches of ordinary numbers, of one sign only, of extreme ones, and of the places where corners tend to
lie. Each is run with the parameters at their start, and twice with them moved. One is also run in other shapes.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from actbench.activations.curve import precision
from actbench.records.translation import COTANGENT, LEAVES, Translation
from actbench.translation.expressions import Untranslatable
from actbench.translation.interpreter import INEXACT, function_of, mixes_channels
from actbench.translation.original import Original
from actbench.translation.shapes import LAYOUTS, Shape

_EXAMPLES = {2: (12,), 3: (3, 4), 4: (2, 3, 2)}
"""The twelve examples of a case, by the number of the input's axes."""
_RANGES = ((1e-30, 1e-3), (5, 80), (80, 1e4), (1e4, 1e15), (1e15, 1e30))
"""The magnitudes of the extreme cases. The last is left out over channels, where PyTorch sums squares in float64."""
_MOVES = (0, 0.2, 1)
_TOLERANCE = 2e-5
_ROUNDING, _SCALES = 2e-6, (0.25, 1, 4) * 2
_HALVES = {"bfloat16": 2**-7, "float16": 2**-10}
_CANCELLING = ("lgamma", "digamma", "gelu")
"""The functions that a library may compute with an absolute error, however small the result."""
_HUGE = 1e30
"""Beyond this, the order of a sum decides whether it overflows."""


class Slot(NamedTuple):
    """The elements of one of a module's tensors that make one knob: a single one, or one for each channel."""

    tensor: str
    elements: np.ndarray

    @property
    def per_channel(self) -> bool:
        return len(self.elements) > 1

    def values(self, original: Original) -> np.ndarray:
        return np.array(original.tensors[self.tensor].detach().float().flatten().tolist(), np.float32)[self.elements]


class Cases(NamedTuple):
    """Batches to compare on. The first axis of each array counts the cases.

    Attributes:
        inputs: The translation's inputs, each of shape (cases, examples, channels).
        cotangent: The gradient that arrives at the output, of the same shape.
        moves: How far each knob is from its start, of shape (cases, 1, channels) or (cases, 1, 1).
        is_extreme: Whether a case may overflow, so that PyTorch's result says nothing where it does.
    """

    inputs: list[np.ndarray]
    cotangent: np.ndarray
    moves: dict[str, np.ndarray]
    is_extreme: list[bool]


def verify(translation: Translation, original: Original, shape: Shape, knobs: Mapping[str, Slot]) -> None:
    """Refuse a translation that differs from the original by more than rounding explains.

    Args:
        translation: The translation.
        original: What it was made from.
        shape: A shape that the original accepts.
        knobs: Where each of the translation's knobs lies in the original.
    """
    cases = _cases(translation, shape.width)
    comparison = _Comparison(translation, cases)
    with _without_subnormals():
        for case in range(len(cases.is_extreme)):
            try:
                found = _in_pytorch(original, _laid_out(shape, shape.layout), knobs, cases, case)
            except Exception:
                if case == 0:
                    raise
                continue  # The original asserts something of its input or its parameters.
            if mismatch := comparison.mismatch(case, found):
                raise Untranslatable(f"differs from its translation: {mismatch}")
        # Without a `dim`, PyTorch's softmax runs over the batch of a tensor with three axes.
        for rank in (4,) if mixes_channels(translation) else (3, 4):
            mismatches, is_ambiguous = [], shape.input_width in _EXAMPLES[rank]
            for other in (_laid_out(shape, layout) for layout in LAYOUTS if len(layout) == rank and not is_ambiguous):
                with contextlib.suppress(Exception):  # It need not accept its channels on either axis.
                    mismatches.append(comparison.mismatch(0, _in_pytorch(original, other, knobs, cases, 0)))
            if mismatches and all(mismatches):
                raise Untranslatable(f"depends on the shape of its input: with {rank} axes, {mismatches[0]}")


def _laid_out(shape: Shape, layout: str) -> Shape:
    return replace(shape, layout=layout, examples=_EXAMPLES[len(layout)])


def _cases(translation: Translation, width: int) -> Cases:
    rng, size = np.random.default_rng(0), (*_EXAMPLES[2], width)
    constants = [node[1] for node in translation.nodes if node[0] == "const"]
    ranges = _RANGES[:-1] if mixes_channels(translation) else _RANGES
    batches, is_extreme, moves = [], [], []
    for scale in _MOVES:
        move = {
            name: scale * (abs(each.start) or 1) * rng.normal(size=(1, width if each.per_channel else 1))
            for name, each in translation.parameters.items()
        }
        knobs = [np.float32(each.start) + np.float32(move[name][0, 0]) for name, each in translation.parameters.items()]
        corners = np.abs(np.array([0, *knobs, *constants, *np.arange(0.5, 6.5, 0.5)]))
        corners = corners[(corners == 0) | ((corners > 1e-30) & (corners < 1e30))].astype(np.float32)
        corners = np.resize([each for corner in dict.fromkeys(corners) for each in (corner, -corner)], size)
        beside = np.where(corners == 0, 1e-12, np.nextafter(corners, rng.choice([-np.inf, np.inf], size), dtype="f"))
        ordinary = 2 * rng.normal(size=size)
        usual = [ordinary, np.abs(ordinary), -np.abs(ordinary), corners, beside]
        extreme = [rng.choice([-1, 1], size) * np.exp(rng.uniform(np.log(a), np.log(b), size)) for a, b in ranges]
        batches += usual + extreme
        is_extreme += [False] * len(usual) + [True] * len(extreme)
        moves += [move] * (len(usual) + len(extreme))
    first = np.array(batches, np.float32)
    # A gated unit's second input is as large as its first. In one example they are equal, and in three it is ordinary.
    second = rng.permuted(first, axis=2)
    second[:, 0], second[:, 1:4] = first[:, 0], rng.normal(size=second[:, 1:4].shape)
    cotangent = rng.uniform(0.5, 1.5, first.shape).astype(np.float32)
    by_knob = {name: np.array([move[name] for move in moves], np.float32) for name in translation.parameters}
    return Cases([first, second][: len(translation.inputs)], cotangent, by_knob, is_extreme)


def _in_pytorch(original: Original, shape: Shape, knobs: Mapping[str, Slot], cases: Cases, case: int) -> list[Any]:
    """Return the original's output, and then its gradient of each of the translation's inputs and knobs."""
    arrays = [each[case] for each in cases.inputs]
    if shape.gate:
        arrays = [np.hstack(arrays)[:, np.argsort(np.concatenate(shape.parts()))]]
    inputs = [shape.tensor(each).requires_grad_() for each in arrays]
    with original.borrowed():
        learned = original.learned
        for name, slot in knobs.items():
            learned[slot.tensor].data.view(-1)[slot.elements] += torch.tensor(cases.moves[name][case, 0])
        result = original(*inputs)
        value = result.detach().double().numpy().copy()
        if value.shape != shape.of(shape.width):
            raise Untranslatable(f"changes the shape, from {shape.of(shape.input_width)} to {value.shape}")
        gradients = original.gradients(result, inputs, shape.tensor(cases.cotangent[case]))
    of_inputs = [shape.rows(each.numpy())[:, part] for each in gradients[: len(inputs)] for part in shape.parts()]
    by_tensor = dict(zip(learned, gradients[len(inputs) :], strict=True))
    of_knobs = [by_tensor[slot.tensor].numpy().ravel()[slot.elements][None] for slot in knobs.values()]
    return [shape.rows(value), *of_inputs, *of_knobs]


class _Comparison:
    """The translation's results on all cases, in the order of `_in_pytorch`, and how far they may be from PyTorch's."""

    def __init__(self, translation: Translation, cases: Cases) -> None:
        self._translation, self._cases = translation, cases
        self._knobs = {
            name: np.float32(each.start) + cases.moves[name] for name, each in translation.parameters.items()
        }
        self._results = self._in_jax()

    def _in_jax(self, rounding: Any = None) -> list[np.ndarray]:
        # Nothing is compiled as a whole, so that each operation is rounded as in PyTorch, and corners are met exactly.
        function = function_of(self._translation, rounding)
        with precision("float32"):
            inputs, knobs = jax.tree.map(jnp.asarray, (self._cases.inputs, self._knobs))
            value, backward = jax.vjp(lambda inputs, knobs: function(*inputs, **knobs), inputs, knobs)
            of_inputs, of_knobs = backward(jnp.asarray(self._cases.cotangent))
        return [np.asarray(each, float) for each in (value, *of_inputs, *(of_knobs[name] for name in self._knobs))]

    def _rounded_otherwise(self, rng: np.random.Generator, scale: float) -> list[np.ndarray]:
        """Return results that another library could give.

        Each function errs by a few last bits, and so does each term of the backward pass, which PyTorch sums in
        another order. That pass is also scaled, since where it overflows and underflows depends on the cotangent.
        """
        nodes, backward = self._translation.nodes, set[object]()
        # An original that computes in float64 has no rounding that would excuse a loss of digits in float32.
        inexact = () if any(node[0] == "float64" for node in nodes) else (*INEXACT, "pow", "sum", "div", *_HALVES)
        for index, (operator, *operands) in enumerate(nodes):
            if operands == [COTANGENT] or (operator not in LEAVES and backward.intersection(operands)):
                backward.add(index)

        def rounded(index: int, result: jax.Array) -> jax.Array:
            operator = str(nodes[index][0])
            if index in backward and operator == "input":
                return result * np.float32(scale)
            if operator not in inexact and index not in backward:
                return result
            errors = (_HALVES.get(operator, _ROUNDING) * rng.uniform(-1, 1, (2, *result.shape))).astype(np.float32)
            result = result * (1 + errors[0])
            return result + errors[1] if operator.startswith(_CANCELLING) else result

        value, *gradients = self._in_jax(rounded)
        return [value, *(gradient / scale for gradient in gradients)]

    @functools.cached_property
    def _effect_of_rounding(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        runs = [self._rounded_otherwise(rng, scale) for scale in _SCALES]
        gaps = (np.abs(np.array(others) - ours) for ours, *others in zip(self._results, *runs, strict=True))
        return [np.nan_to_num(gap, nan=np.inf, posinf=np.inf).max(axis=0) for gap in gaps]

    @np.errstate(all="ignore")
    def mismatch(self, case: int, expected: list[np.ndarray]) -> str | None:
        """Describe the difference from PyTorch's results at the smallest input that has one, or return None."""
        for number, theirs in enumerate(expected):
            ours = self._results[number][case]
            usual = np.abs(self._results[number][0])
            floor = min(1.0, float(usual[np.isfinite(usual)].max(initial=0))) if ours.shape[0] > 1 else 1.0
            excess = np.abs(ours - theirs) - _TOLERANCE * (np.abs(theirs) + floor / 10)
            is_excused = ~(np.abs(theirs) < _HUGE) & (self._cases.is_extreme[case] | ~(np.abs(ours) < _HUGE))
            wrong = ~is_excused & ~(excess <= 0)
            if wrong.any():
                wrong &= ~(np.isfinite(ours) & (excess <= 4 * self._effect_of_rounding[number][case]))
            if wrong.any():
                size = np.abs(self._cases.inputs[0][case][: len(wrong), : wrong.shape[1]])
                at = np.unravel_index(np.argmin(np.where(wrong, np.abs(np.log(size + 1e-3)), np.inf)), wrong.shape)
                return f"{self._subject(case, number, at)} is {theirs[at]:.7g} in PyTorch and {ours[at]:.7g} in JAX"
        return None

    def _subject(self, case: int, number: int, at: Any) -> str:
        inputs, names = dict(zip(self._translation.inputs, self._cases.inputs, strict=True)), list(self._knobs)
        if number <= len(inputs):
            places = [f"{name} = {values[case][at]:.7g}" for name, values in inputs.items()]
        else:
            places = [f"{name} from {each[case].min():.4g} to {each[case].max():.4g}" for name, each in inputs.items()]
        knobs = (f"{name} = {each[case, 0, at[1] % each.shape[2]]:.7g}" for name, each in self._knobs.items())
        what = f"the gradient of {[*inputs, *names][number - 1]}" if number else "the value"
        return f"at {', '.join([*places, *itertools.islice(knobs, 8)])}, {what}"


@contextlib.contextmanager
def _without_subnormals() -> Iterator[None]:
    """Make PyTorch round subnormal numbers to zero, as XLA does."""
    was_flushing = not torch.tensor(1e-30) * 1e-10
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
