import functools
import math

import numpy as np
import pytest
from scipy import optimize, special

from actbench.lab import critical_point
from actbench.lab.gaussian import second_moment
from actbench.lab.theory import Signal, phase_diagram, propagate
from actbench.resolve import resolve

NODES, WEIGHTS = special.roots_hermitenorm(400)


@functools.cache
def signal(text):
    return Signal(resolve(text))


def expect(g, q):
    return g(math.sqrt(q) * NODES) @ WEIGHTS / WEIGHTS.sum()


def gelu(z):
    return z * special.ndtr(z)


def test_relus_kernel_is_the_arc_cosine_kernel():
    t = np.linspace(0, np.pi, 13)
    true = (np.sin(t) + (np.pi - t) * np.cos(t)) / (2 * np.pi)
    assert signal("relu").kernel(1, np.cos(t)) == pytest.approx(true, abs=1e-7)
    assert signal("reglu").kernel(3, np.cos(t)) == pytest.approx(9 * true * np.cos(t), abs=1e-6)
    assert signal("step").kernel(1, np.cos(t)) == pytest.approx((np.pi - t) / (2 * np.pi), abs=1e-6)


def test_the_three_published_points_on_the_edge_of_chaos():
    assert critical_point(resolve("relu")) == (2, 0)
    assert signal("relu").edges(0.05) == signal("relu").marginal_edges() == []
    ((tanh,), (edge,)) = signal("tanh").edges(0.05), signal("gelu").marginal_edges()
    assert tanh.weight_variance == pytest.approx(1.76095, abs=1e-5)
    assert (edge.weight_variance, edge.bias_variance) == pytest.approx((1.98306, 0.17292), abs=1e-5)
    assert edge.second_moment == pytest.approx((3 + math.sqrt(17)) / 2)


def test_each_branch_of_the_critical_rule():
    assert critical_point(resolve("tanh")) == critical_point(resolve("elu")) == (1, 0)
    assert critical_point(resolve("leaky_relu(alpha=0.5)")) == (1.6, 0)
    # GELU's zero-bias point, at a weight variance of 4, repels.
    weight = 1 / expect(lambda z: (special.ndtr(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * np.pi)) ** 2, 1)
    assert critical_point(resolve("gelu")) == pytest.approx((weight, 1 - weight * expect(lambda z: gelu(z) ** 2, 1)))
    assert critical_point(resolve("bilinear")) == (0.5, 0.5)
    assert [critical_point(resolve(name)) for name in ("softplus", "step", "softmax")] == [None] * 3


def test_the_sigmoids_zero_bias_edge_has_a_positive_second_moment():
    weight, bias = critical_point(resolve("sigmoid"))
    q = optimize.brentq(lambda q: weight * expect(lambda z: special.expit(z) ** 2, q) - q, 1, 100)
    slope = weight * expect(lambda z: (special.expit(z) * special.expit(-z)) ** 2, q)
    assert (bias, slope) == (0, pytest.approx(1, abs=2e-3))


@pytest.mark.parametrize(("name", "after"), [("relu", 1), ("gelu", 3.2e-5), ("silu", 3.5e-6)])
def test_twenty_layers_of_he_weights(name, after):
    assert propagate(signal(name), "he", 2, 0).second_moments[20] == pytest.approx(after, rel=0.02)


@pytest.mark.parametrize(
    ("name", "stability"), [("gelu", "unstable"), ("silu", "unstable"), ("tanh", "stable"), ("selu", "stable")]
)
def test_the_matched_gains_fixed_point(name, stability):
    found = propagate(signal(name), "matched", 1 / second_moment(resolve(name)), 0)
    assert {point.second_moment: point.stability for point in found.fixed_points}[1] == stability


def test_the_maps_slope_and_the_depth_scales_on_both_sides_of_the_edge():
    for weight, phase in ((1.2, "ordered"), (3.0, "chaotic")):
        found = propagate(signal("tanh"), "", weight, 0.05)

        def step(q, weight=weight):
            return weight * expect(lambda z: np.tanh(z) ** 2, q) + 0.05

        q, c, gaps = optimize.fixed_point(step, 1.0), 0.5, []
        for _ in range(60):
            u = math.sqrt(q) * NODES[:, None]
            v = c * u + math.sqrt(q * (1 - c * c)) * NODES
            c, before = (weight * (WEIGHTS @ (np.tanh(u) * np.tanh(v)) @ WEIGHTS) / (2 * np.pi) + 0.05) / q, c
            gaps.append(c - before)
        assert (found.phase, found.settles_at) == (phase, pytest.approx(q, rel=1e-5))
        assert found.fixed_points[0].slope == pytest.approx((step(q + 1e-4) - step(q - 1e-4)) / 2e-4, rel=1e-5)
        assert found.depth_scale == pytest.approx(1 / math.log(gaps[-2] / gaps[-1]), rel=0.01)


def test_relus_phase_diagram():
    phases = phase_diagram(signal("relu"), 2)
    for weight, factor in zip(phases.weight_variances, phases.gradient_factors[10], strict=True):
        assert factor == (pytest.approx(weight / 2, rel=0.01) if weight < 1.999 else None) or abs(weight - 2) < 1e-9


@pytest.mark.parametrize(
    ("name", "unit", "weight", "bias"),
    [
        ("tanh", lambda u, v: np.tanh(u), 2.5, 0.1),
        ("gelu", lambda u, v: gelu(u), 1.6, 0.2),
        ("glu", lambda u, v: special.expit(u) * v, 2.5, 0.2),
    ],
)
def test_a_wide_random_network_follows_the_theory(name, unit, weight, bias):
    """Given a layer's outputs, a normal matrix's products with them are normal, so the matrix need not be stored."""
    rng, width = np.random.default_rng(0), 100_000
    predicted, z = propagate(signal(name), "", weight, bias), rng.normal(size=(2, 2, width))
    for layer in range(1, 7):
        _, triangle = np.linalg.qr(unit(*z).T)
        z = triangle.T @ rng.normal(size=(2, 2, width)) * math.sqrt(weight / width)
        z += rng.normal(size=(2, 1, width)) * math.sqrt(bias)
        gram = z[0] @ z[0].T / width
        assert gram[0, 0] == pytest.approx(predicted.second_moments[layer], rel=0.04)
        assert gram[0, 1] / math.sqrt(gram[0, 0] * gram[1, 1]) == pytest.approx(predicted.correlations[layer], abs=0.02)
