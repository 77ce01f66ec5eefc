"""`check` and `inspect` on functions of g and u, against closed forms and SciPy."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from actbench.activations.curve import Curve
from actbench.lab import check, critical_point, inspect, vet
from actbench.lab.gaussian import Unresolved, expect_pair, second_moment
from actbench.lab.inspection import gaussian_moments
from actbench.lab.theory import Signal
from actbench.report.commands.lab import inspection_panels, inspection_text
from actbench.resolve import resolve

pytestmark = pytest.mark.usefixtures("gates", "quick_compilation")
slow = pytest.mark.slow
Phi, phi = stats.norm.cdf, stats.norm.pdf


def formula(text):
    return resolve(f'formula("{text}")')


def normal_mean(function, *corners, q=1.0):
    points = [corner / math.sqrt(q) for corner in corners] or None
    return integrate.quad(lambda x: function(x * math.sqrt(q)) * phi(x), -12, 12, points=points, epsabs=1e-13)[0]


def clipped_square(limit):
    """E[clip(Z, -limit, limit)^2] for a standard normal Z."""
    return 2 * Phi(limit) - 1 - 2 * limit * phi(limit) + 2 * limit**2 * Phi(-limit)


@pytest.mark.parametrize(
    ("text", "true"),
    [
        ("relu(g) * relu(u)", 1 / 4),
        ("clip(g + u, -0.7, 0.7)", 2 * clipped_square(0.7 / math.sqrt(2))),
        ("g^2 + u^2 < 1.3", 1 - math.exp(-1.3 / 2)),
        ("sin(g * u)", (1 - 5**-0.5) / 2),
    ],
)
def test_the_second_moment_copes_with_corners_and_jumps_along_any_curve(text, true):
    assert second_moment(formula(text)) == pytest.approx(true, rel=1e-7)


def test_the_clamped_swiglu_has_the_moments_that_scipy_gives():
    def gate(g):
        return min(g, 1.3) * special.expit(1.702 * min(g, 1.3))

    def gate_slope(g):
        return (g < 1.3) * special.expit(1.702 * g) * (1 + 1.702 * g * special.expit(-1.702 * g))

    activation = resolve("clamped(limit=1.3)")
    square, other = normal_mean(lambda g: gate(g) ** 2, 1.3), 1 + clipped_square(1.3)
    slope = normal_mean(lambda g: gate_slope(g) ** 2, 1.3) * other + square * (2 * Phi(1.3) - 1)
    found, moments = gaussian_moments(Curve(activation)), Signal(activation).moments(1.0)
    assert (found.mean, found.gain) == pytest.approx((normal_mean(gate, 1.3), (square * other) ** -0.5), rel=1e-7)
    assert (found.mean_squared_slope, moments.slope, moments.second) == pytest.approx((slope, slope, square * other))
    assert critical_point(activation) == pytest.approx((1 / slope, 1 - square * other / slope), rel=1e-6)


def test_drelu_is_three_quarters_zeros_and_has_the_square_of_relus_kernel():
    activation, angles = formula("relu(g) * relu(u)"), np.linspace(0, np.pi, 5)
    found = gaussian_moments(Curve(activation))
    assert (found.mean, found.zero_share, found.mean_squared_slope) == pytest.approx((1 / (2 * np.pi), 0.75, 0.5))
    relu = (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / (2 * np.pi)
    assert Signal(activation).kernel(3, np.cos(angles)) == pytest.approx(9 * relu**2, abs=1e-5)


@pytest.mark.parametrize("q", [0.01, 1.0, 400.0])
def test_a_function_of_the_sum_has_the_theory_of_one_input_at_twice_the_variance(q):
    def second(q):
        return normal_mean(lambda z: np.tanh(z) ** 2, -3, 0, 3, q=2 * q)

    slope = 2 * normal_mean(lambda z: (1 - np.tanh(z) ** 2) ** 2, -3, 0, 3, q=2 * q)
    growth = (second(1.001 * q) - second(0.999 * q)) / (0.002 * q)
    assert Signal(formula("tanh(g + u)")).moments(q) == pytest.approx((second(q), growth, slope), rel=1e-5)


@slow
@pytest.mark.parametrize(("text", "weight"), [("max(g, u)", 1), ("relu(g + u)", 1), ("tanh(g + u)", 0.5)])
def test_the_critical_point_of_a_unit_that_is_no_product(text, weight):
    assert critical_point(formula(text)) == pytest.approx((weight, 0), abs=1e-6)


@slow
def test_what_is_not_computed_is_said():
    found = inspect(formula("max(g, u)"), "maxout")
    assert (found.gaussian.mean, found.gaussian.gain) == pytest.approx((math.pi**-0.5, 1))
    assert set(found.theory.kernel) == {found.theory.inits[0].correlations[-1]} == {None}
    assert "not computed" in inspection_text([found], 200).split("kernel at")[1].partition("\n")[0]


@slow
def test_an_integral_that_diverges_or_does_not_settle_gives_no_number():
    assert expect_pair(lambda g, u: [np.exp(g * u)])[0] == math.inf
    with pytest.raises(Unresolved):
        expect_pair(lambda g, u: [np.sin(1e4 * g * u) ** 2])


def leaves(tree, roughly=False):
    if isinstance(tree, dict | list | tuple):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part, roughly)]
    return [pytest.approx(tree, rel=1e-3, abs=1e-5) if roughly and isinstance(tree, float) else tree]


@pytest.mark.parametrize("text", ['formula("silu(g) * u")', pytest.param("restated", marks=slow)])
def test_a_restated_swiglu_is_inspected_as_the_built_in_is(text):
    ours, builtin = (inspect(resolve(name), name, phases=True) for name in (text, "swiglu"))
    shared = {"kind", "minimum", "gaussian", "theory", "curve", "surface"}
    assert leaves(ours.model_dump(include=shared)) == leaves(builtin.model_dump(include=shared), roughly=True)
    assert (ours.gaussian, second_moment(resolve(text))) == (builtin.gaussian, second_moment(resolve("swiglu")))
    assert critical_point(resolve(text)) == critical_point(resolve("swiglu"))
    assert ours.anatomy_in_u.slope_at_zero == pytest.approx(special.expit(1))
    # Rows are values of u, so the last entry of the first row is at g = 10, u = -10.
    assert (ours.surface.value[0][-1], ours.surface.slope_u[0][-1]) == pytest.approx((-100, 10), rel=1e-3)
    assert {"Slope in g", "Slope in u"} <= {plot.title for row in inspection_panels([ours]) for plot in row.charts}


def test_a_sound_unit_passes_with_its_corners_in_both_inputs():
    report = check(formula("relu(g) * min(u, 3)"))
    assert {item.level for item in report.findings} == {"note"}
    assert [(b.input, b.z, b.held, b.left, b.right) for b in report.breaks] == [("g", 0, 1, 0, 1), ("u", 3, 1, 1, 0)]
    assert all(max(a.value, a.slope) <= a.tolerance for a in report.accuracy)


@slow
@pytest.mark.parametrize("name", ["restated", pytest.param("clamped", marks=pytest.mark.slow)])
def test_a_sound_plugin_passes(name):
    assert check(resolve(name)).passed


@slow
def test_limits_and_second_derivatives_are_checked_in_each_input():
    found = {(item.check, item.input): item.what for item in check(resolve("restated")).findings}
    assert found["limits", "g"].startswith(
        ("the value at g = -inf, u = 1 is nan", "the derivative in g at g = inf, u = 1")
    )
    assert found["curvature tails", "g"].startswith("a lost tail: the second derivative in g at g = ")
    assert {("limits", "u"), ("curvature tails", "u")}.isdisjoint(found)


def test_the_quick_check_finds_a_slope_that_is_wrong_for_some_g_only():
    assert (
        "the derivative in u at g = -2.5, u = 0 is 0, but differences give -0.986614" in vet(resolve("detached_u"))[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "what"),
    [
        ("detached_g", "slope", "the derivative in g at g = "),
        ("overflowing_u", "finite", "the derivative in u at g = 1, u = 89 is nan in float32"),
        ("hiding_u", "NaN", "the input g = 1, u = NaN gives 0"),
        ("singular", "finite", "the value at g = 0, u = 0 is nan"),
        ("detached_knob", "knob slopes", "the derivative in a at g = "),
        ("boastful", "declared slope", "the declared slope in u at g = 1, u = 0 is 2, but autodiff gives 1"),
        ("boastful", "declared properties", "bounds=(0, inf) is declared, but f(-"),
    ],
)
def test_a_fault_is_named_with_both_inputs(name, kind, what):
    faults = [item for item in check(resolve(name)).findings if item.level == "fault"]
    assert any(item.check == kind and what in item.what for item in faults), faults
