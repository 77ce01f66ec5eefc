"""This module collects everything that `actbench inspect` reports about one activation."""

import math

import numpy as np

from actbench.activations.curve import Curve, rounded, sample_shape
from actbench.activations.declare import describe
from actbench.activations.definition import Activation
from actbench.errors import InputError
from actbench.lab import gaussian
from actbench.lab.anatomy import anatomy, tidy
from actbench.lab.gaussian import Unresolved, expect, expect_pair
from actbench.lab.theory import Signal, theory
from actbench.records.lab import Gaussian, Inspection, KnobRange, Point, Surface

_PLOTTED = np.linspace(-5, 5, 401).round(6)


def inspect(activation: Activation, name: str, bias_variance: float = 0.05, phases: bool = False) -> Inspection:
    """Examine an activation's shape, its moments under normal inputs, and its signal theory.

    Args:
        activation: The activation, from `resolve`.
        name: The text that spells it, for the record.
        bias_variance: The bias variance at which the edge of chaos is solved.
        phases: Whether to add the grids that the figure needs: the phase diagram, and a gated unit's surfaces.

    Returns:
        The measurements, as a record that needs no JAX to read.
    """
    if not 0 <= bias_variance < math.inf:
        raise InputError(f"a bias variance must be finite and at least 0, not {bias_variance}")
    definition, curve, notes = activation.definition, Curve(activation), []
    pointwise, two_inputs = definition.kind != "vector", activation.two_inputs
    parts, in_u = anatomy(curve) if pointwise else None, anatomy(curve.section(1)) if two_inputs else None
    moments, signal_theory, unresolved = Gaussian(**dict.fromkeys(Gaussian.model_fields)), None, None
    try:
        moments = gaussian_moments(curve)
        if pointwise and moments.gain is not None:
            signal_theory = theory(Signal(activation), bias_variance, phases)
    except Unresolved as error:
        unresolved = error
    if activation.gated:
        shape = "The shapes are sections, in g at u = 1 and in u at g = 1." if in_u else "The shape is the gate's."
        notes.append(f"{shape} The Gaussian figures and the theory are the whole unit's.")
    if not pointwise:
        notes.append(
            f"The Gaussian figures are Monte Carlo estimates at width {gaussian.VECTOR_WIDTH}. The curve is the first "
            "of two channels, with the other at 0. The signal theory is for pointwise and gated activations."
        )
    elif unresolved:
        notes.append(f"There is no signal theory, since {unresolved}.")
    elif not signal_theory:
        notes.append(f"There is no signal theory, since E[f({'G, U' if two_inputs else 'Z'})^2] is zero or not finite.")
    elif not signal_theory.has_kernel:
        notes.append(
            "The kernel, the correlations and the depth scales are not computed, since it is not a function of g times "
            "a function of u."
        )
    if any(found.kind == "jump" for section in (parts, in_u) if section for found in section.breaks):
        notes.append("Derivatives, and so the phase and the edge of chaos, leave out its jumps, as gradients do.")
    if curve.epsilon > 1e-10:
        notes.append("Part of it can only be computed in a narrow type, so a tail that rounds may look flat.")
    if definition.recipe.init:
        notes.append(f"In a study it keeps its own {definition.recipe.init} weights, whatever `init` says.")
    low = parts.range[0] if parts else None
    formula = describe(definition)["formula"]
    return Inspection(
        activation=name,
        name=activation.name,
        kind="gated" if activation.gated else definition.kind,
        formula=f"gate: {formula}" if formula and activation.gated and not definition.gated else formula,
        knobs=tuple(_knob_range(activation, key) for key in definition.knobs),
        minimum=Point(z=low.z, value=low.value) if low and low.z is not None and low.value is not None else None,
        gaussian=moments,
        anatomy=parts,
        anatomy_in_u=in_u,
        surface=_surface(curve) if phases and pointwise and activation.gated else None,
        vector_facts=() if pointwise else _vector_facts(curve),
        theory=signal_theory,
        curve=sample_shape(activation, _PLOTTED),
        curvature=rounded(curve.curvature(_PLOTTED)) if pointwise else None,
        notes=tuple(notes),
    )


def gaussian_moments(curve: Curve) -> Gaussian:
    """Return the output's moments under standard normal inputs. Its squared derivative is summed over its inputs."""

    def integrands(*inputs: np.ndarray) -> list[np.ndarray]:
        value = curve.value(*inputs)
        slopes = curve.partials(*inputs) if two_inputs else [curve.slope(*inputs)]
        return [value, value**2, np.where(np.isnan(value), np.nan, value == 0), np.square(slopes).sum(axis=0)]

    two_inputs = curve.activation.two_inputs
    with np.errstate(all="ignore"):
        if curve.activation.definition.kind == "vector":
            rows = gaussian.normal_rows(gaussian.VECTOR_WIDTH)
            value, jacobians = curve.rows(rows), curve.rows(rows[:512], "jacobian")
            mean, second, zeros, slope = map(np.mean, (value, value**2, value == 0, (jacobians**2).sum(axis=2)))
        elif two_inputs:
            mean, second, zeros, slope = expect_pair(integrands, rtol=max(1e-10, curve.epsilon), atol=1e-30)
        else:
            mean, second, zeros, slope = expect(integrands, rtol=max(1e-10, curve.epsilon / 10))
        if curve.activation.gated and not two_inputs:
            mean, slope = 0 * mean, slope + second
        figures = {
            "mean": mean if abs(mean) > 1e-9 * second**0.5 or not np.isfinite(second) else 0.0,
            "second_moment": second,
            "variance": np.maximum(second - mean**2, 0),
            "gain": second**-0.5 if np.isfinite(second) else np.nan,
            "zero_share": np.round(zeros, 9),
            "mean_squared_slope": slope,
        }
    return Gaussian(**dict(zip(figures, rounded(np.array(list(figures.values())), 8), strict=True)))


def _surface(curve: Curve) -> Surface:
    axis = _PLOTTED[::4] * 2
    g, u = np.meshgrid(axis, axis)
    if curve.activation.two_inputs:
        tables = curve.value(g, u), *curve.partials(g, u)
    else:
        tables = curve.value(g) * u, curve.slope(g) * u, curve.value(g)
    value, slope_g, slope_u = (tuple(rounded(row, 4) for row in table) for table in tables)
    return Surface(axis=tuple(axis.tolist()), value=value, slope_g=slope_g, slope_u=slope_u)


def _vector_facts(curve: Curve) -> tuple[str, ...]:
    z = gaussian.normal_rows(8)[:256] * np.geomspace(0.1, 10, 256)[:, None]
    value, jacobians = curve.rows(z), curve.rows(z, "jacobian")

    def same(left: np.ndarray, right: np.ndarray | float) -> bool:
        return bool(np.allclose(left, right, rtol=1e-6, atol=1e-7))

    facts = {
        "outputs are not negative": (value >= 0).all(),
        f"outputs sum to {tidy(round(value[0].sum(), 6)):g}": same(value.sum(axis=1), value[0].sum()),
        "unchanged by a shift": same(curve.rows(z + 1.7), value),
        "unchanged by a positive scale": same(curve.rows(1.7 * z), value),
        "follows a permutation of its channels": all(
            same(curve.rows(z[:, order]), value[:, order]) for order in ([1, 0, *range(2, 8)], [*range(1, 8), 0])
        ),
        "Jacobian is symmetric": same(jacobians, jacobians.swapaxes(1, 2)),
        "Jacobian rows sum to 0": same(jacobians.sum(axis=2), 0.0),
    }
    return tuple(fact for fact, holds in facts.items() if holds)


def _knob_range(activation: Activation, name: str) -> KnobRange:
    low, high = activation.definition.knobs[name].ends
    return KnobRange(name=name, value=activation.knobs[name], low=low, high=high, learned=name in activation.learned)
