import functools
import math

import pytest

from actbench.activations.curve import Curve
from actbench.lab import inspect
from actbench.lab.anatomy import anatomy
from actbench.lab.gaussian import second_moment
from actbench.lab.inspection import gaussian_moments
from actbench.resolve import resolve
from tests.activations.exact import FORMULAS, mp

pytestmark = pytest.mark.usefixtures("plugin", "quick_compilation")
near = functools.partial(pytest.approx, abs=2e-6)


@functools.cache
def parts(text):
    return anatomy(Curve(resolve(text)))


def pairs(bounds):
    return [(bound.value, bound.z) for bound in bounds]


@pytest.mark.parametrize(("name", "guess"), [("gelu", -0.75), ("silu", -1.28), ("mish", -1.19)])
def test_minima(name, guess):
    z = mp.findroot(lambda z: mp.diff(FORMULAS[name], z), guess)
    assert pairs(parts(name).range) == [(near(float(FORMULAS[name](z))), near(float(z))), (None, None)]
    assert parts(name).monotonicity is None


@pytest.mark.parametrize(
    ("name", "values", "slopes", "monotonicity"),
    [
        ("identity", [(None, None)] * 2, [(1, 0), (1, 0)], "increasing"),
        ("step", [(0, 0), (1, 0)], [(0, 0), (0, 0)], "non-decreasing"),
        ("sigmoid", [(0, None), (1, None)], [(0, None), (0.25, 0)], "increasing"),
        ("tanh", [(-1, None), (1, None)], [(0, None), (1, 0)], "increasing"),
        ("relu", [(0, 0), (None, None)], [(0, 0), (1, 0)], "non-decreasing"),
        ("relu2", [(0, 0), (None, None)], [(0, 0), (None, None)], "non-decreasing"),
        ("elu", [(-1, None), (None, None)], [(0, None), (1, 0)], "increasing"),
        ("softplus", [(0, None), (None, None)], [(0, None), (1, None)], "increasing"),
        ("hard_swish", [(-0.375, -1.5), (None, None)], [(-0.5, -3), (1.5, 3)], None),
        ("snake", [(None, None)] * 2, [(0, -0.785398), (2, 0.785398)], "increasing"),
        ("threshold", [(0, 0), (None, None)], [(0, 0), (1, 1.234)], "non-decreasing"),
    ],
)
def test_bounds_that_are_attained_are_told_from_those_that_are_approached(name, values, slopes, monotonicity):
    found = parts(name)
    assert (pairs(found.range), pairs(found.slope_range), found.monotonicity) == (values, slopes, monotonicity)


def test_symmetry_and_homogeneity():
    symmetries = {"tanh": "odd", "sigmoid": "f(z) + f(-z) = 1", "gelu": "f(z) - f(-z) = z", "mish": None}
    assert {name: parts(name).symmetry for name in symmetries} == symmetries
    assert parts("rectified_sine").symmetry == "even"
    degrees = {"step": 0, "relu": 1, "identity": 1, "relu2": 2, "gelu": None, "softplus": None}
    assert {name: parts(name).homogeneity for name in degrees} == degrees


def test_gelus_curvature_is_two_less_z_squared_times_the_density():
    assert pairs([parts("gelu").curvature_peak]) == [(near(2 / math.sqrt(2 * math.pi)), 0)]
    assert parts("gelu").inflections == near([-math.sqrt(2), math.sqrt(2)])


@pytest.mark.parametrize(("a", "tau"), [(0.1, 1.0), (0.3, 0.05)])
def test_smooth_leaky_meets_its_requirements(a, tau):
    found, drop = parts(f"smooth_leaky(a={a}, tau={tau})"), (1 - a) * tau * math.log(2)
    assert (found.value_at_zero, found.slope_at_zero, found.breaks) == (0, near((1 + a) / 2), ())
    assert pairs(found.slope_range) == [(a, None), (1, None)]
    assert [found.left.asymptote, found.right.asymptote] == [near((a, -drop)), near((1, -drop))]
    assert pairs([found.curvature_peak]) == [(near((1 - a) / (4 * tau)), 0)]


def test_limits_that_the_knobs_approach():
    z = [-2, -0.1, 0, 0.1, 2]
    sharp, leaky = (Curve(resolve(text)).value(z) for text in ("smooth_leaky(tau=1e-6)", "leaky_relu(alpha=0.1)"))
    assert sharp == near(leaky)
    assert max(Curve(resolve("softplus(beta=4)")).value(z) - Curve(resolve("relu")).value(z)) == near(math.log(2) / 4)


def test_tails_and_domains():
    assert (parts("tanh").right.limit, parts("tanh").right.saturates_from) == (1, round(math.acosh(10), 3))
    assert (parts("snake").right.limit, parts("snake").right.asymptote) == ("inf", None)
    assert parts("rectified_sine").left.limit == "none"
    assert (parts("logarithm").domain, parts("gelu").domain) == (((0, None),), ((None, None),))
    assert pairs(parts("logarithm").range) == [(None, None)] * 2


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "elu", "selu", "gelu", "silu", "smooth_leaky", "snake"])
def test_gaussian_moments(name):
    def expect(g):
        with mp.workdps(15):
            return float(mp.quad(lambda z: g(z) * mp.npdf(z), [-12, -3, 0, 3, 12], method="gauss-legendre"))

    f, found = FORMULAS[name], gaussian_moments(Curve(resolve(name)))
    mean, second = expect(f), expect(lambda z: f(z) ** 2)
    assert (found.mean, found.second_moment, found.variance) == pytest.approx(
        (mean, second, second - mean**2), abs=1e-7
    )
    assert (found.gain, second_moment(resolve(name))) == pytest.approx((second**-0.5, second), abs=1e-7)
    assert found.mean_squared_slope == near(expect(lambda z: mp.diff(f, z) ** 2))
    assert found.zero_share == (0.5 if name == "relu" else 0)


def test_moments_across_a_jump_and_of_a_fast_wave_and_where_there_are_none():
    found, tail, density = gaussian_moments(Curve(resolve("threshold"))), mp.ncdf(-1.234), mp.npdf(1.234)
    true = [density, tail + 1.234 * density, 1 - tail, tail]
    got = [found.mean, found.second_moment, found.zero_share, found.mean_squared_slope]
    assert got == pytest.approx([*map(float, true)], abs=1e-7)
    assert gaussian_moments(Curve(resolve("sine(omega=300)"))).mean_squared_slope == pytest.approx(45000)
    assert {value for _, value in gaussian_moments(Curve(resolve("logarithm")))} == {None}


def test_gated_and_vector_activations():
    gated, softmax = gaussian_moments(Curve(resolve("reglu"))), inspect(resolve("softmax"), "softmax")
    assert (gated.mean, gated.variance, gated.mean_squared_slope) == (0, 0.5, 1)
    assert {"outputs sum to 1", "unchanged by a shift", "Jacobian rows sum to 0"} <= set(softmax.vector_facts)
    assert "unchanged by a positive scale" not in softmax.vector_facts
    assert (softmax.gaussian.mean, softmax.minimum, softmax.theory) == (1 / 64, None, None)
