"""Plugins and formulas of g and u, as functions."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import actbench
from actbench import InputError, get_activation
from actbench.activations import describe_catalogue
from actbench.activations.curve import Curve
from actbench.lab.anatomy import anatomy
from actbench.resolve import resolve

pytestmark = pytest.mark.usefixtures("gates", "quick_compilation")
G, U = np.meshgrid(np.float32([-9, -1.5, 0.25, 3, 8]), np.float32([-8, -0.5, 2, 9]))
CLAMPED = 'formula("min(g, 7) * sigmoid(1.702 * min(g, 7)) * (clip(u, -7, 7) + 1)")'


@pytest.mark.parametrize("text", ["clamped", CLAMPED])
def test_the_clamped_swiglu_has_its_published_values_in_each_dtype(text):
    c = np.minimum(G, 7).astype(float)
    true, function = c * special.expit(1.702 * c) * (np.clip(U, -7, 7) + 1), jax.jit(get_activation(text))
    np.testing.assert_allclose(function(G, U), true, rtol=1e-5)
    half = function(G.astype(jnp.bfloat16), U.astype(jnp.bfloat16))
    assert half.dtype == jnp.bfloat16
    np.testing.assert_allclose(half.astype(float), true, rtol=0.05)


def test_get_activation_broadcasts_the_projections_and_needs_both():
    function = get_activation('formula("relu(g) * relu(u)")')
    assert function([[-1], [2]], [3, -1, 0.5]).tolist() == [[0, 0, 0], [6, 0, 1]]
    with pytest.raises(InputError, match="both projections"):
        function(G)


def _sigmoid(x):
    return 1 / (1 + mp.exp(-x))


@pytest.mark.parametrize(
    ("text", "true"),
    [
        ('formula("silu(g) * tanh(u)")', lambda g, u: g * _sigmoid(g) * mp.tanh(u)),
        ('formula("g * log(u) if u > 0 else sqrt(g) * u^3")', lambda g, u: mp.sqrt(g) * u**3),
        pytest.param("restated", lambda g, u: g * _sigmoid(g) * u, marks=pytest.mark.slow),
        pytest.param(
            'formula("integral(1 / (1 + u^2)) * sin(g)")', lambda g, u: mp.atan(u) * mp.sin(g), marks=pytest.mark.slow
        ),
    ],
)
def test_three_derivatives_in_either_mode_agree_with_mpmath(text, true):
    function, point = get_activation(text), (0.75, -1.0)
    expected = np.empty((2, 2, 2))
    for index in itertools.product((0, 1), repeat=3):
        expected[index] = mp.diff(true, point, (3 - sum(index), sum(index)))
    for mode in (jax.jacfwd, jax.jacrev):
        third = jax.jit(mode(mode(mode(lambda x: function(x[0], x[1])))))(np.float32(point))
        np.testing.assert_allclose(third, expected, rtol=1e-4, atol=1e-5)


def test_an_unused_branch_does_not_spoil_the_gradient_of_a_slope_in_a_learned_knob():
    activation = resolve('formula("a * sqrt(g) * u if g > 0 else a^2 * g * u", a=2, learn=True)')

    def slope(a):
        return jax.grad(lambda g: activation(g, 3.0, a=a))(np.float32(-1))

    assert jax.jit(jax.grad(slope))(2.0) == 12


def test_a_curve_is_the_section_in_g_at_u_equal_to_1():
    curve = Curve(resolve('formula("relu(g)^2 * (u + 2) + abs(g - u)")'))
    assert (curve.value(3.0), curve.slope(3.0), curve.curvature(3.0)) == (29, 19, 6)
    assert [(found.kind, found.z) for found in anatomy(curve).breaks] == [("corner", 1)]


def test_the_stabilising_rewrites_apply_to_each_input():
    function = get_activation('formula("g / (1 + exp(-g)) * log(1 + exp(u))")')
    value, slopes = jax.jit(jax.value_and_grad(function, (0, 1)))(200.0, 300.0)
    assert (value, *slopes) == (60000, 300, 200)


def test_corners_that_cancel_in_the_value_cancel_in_both_slopes():
    function = get_activation('formula("max(g, u) + min(g, u) + relu(u) - relu(-u)")')
    assert jax.jit(jax.grad(function, (0, 1)))(0.0, 0.0) == (1, 2)


def test_a_condition_on_one_input_does_not_hide_a_nan_in_the_other():
    assert np.isnan(get_activation('formula("u * (g > 0)")')(-1.0, np.nan))


def test_g_and_u_stay_knobs_where_they_are_given_values():
    activation = resolve('formula("z * sigmoid(g * z) + u", g=1.5, u=0.25)')
    assert not activation.gated
    assert activation(np.float32(2)) == pytest.approx(2 * special.expit(3) + 0.25)
    # The identity that the released version gives.
    assert activation.identity == {"name": "formula", "version": "0bd5a93506b0451b", "knobs": {"g": 1.5, "u": 0.25}}


def test_a_formula_is_typeset_in_its_own_inputs():
    written = resolve('formula("integral(sigmoid(g)) * u")').definition.written
    assert (written.inputs, written.text) == ("g, u", "integral(sigmoid(g)) * u")
    assert written.latex == r"\left(\int _{0}^{g} \sigma \left(t\right)\,dt\right)\,u"


def test_a_plugin_is_listed_as_gated_with_its_knobs():
    rows = {row["name"]: row for row in describe_catalogue()}
    assert (rows["restated"]["kind"], rows["branching"]["knobs"]) == ("gated", "a=1, b=2")
    assert (rows["restated"]["formula"], rows["branching"]["formula"]) == ("f(g, u) = silu(g) u", "f(g, u)")


def test_an_input_that_a_knob_switches_off_is_not_ignored():
    assert resolve("switched_off(learn=True)").gated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("joined", r"joined .* changes the shape, from \(3, 8\) to \(3, 16\)"),
        ("pair", "pair .* must return one array, not tuple"),
        ("comparing", "comparing .* must return floating-point numbers, not bool"),
        ("raising", r"raising \(.*gates.py, line \d+\) raised KeyError"),
        ("without_up", "without_up .* ignores its input up"),
        ("without_gate", "without_gate .* ignores its input gate"),
        ("normalised", "normalised .* mixes channels"),
        ("clamped(limt=3)", "unknown clamped knob 'limt'. Did you mean 'limit'"),
        ("gated(clamped)", "clamped is already a gated unit: it takes both projections"),
        ('gated(formula("g * u"))', "already a gated unit: it takes both projections"),
        ('formula("z * u")', "column 5: z and u cannot both be inputs"),
        ('formula("g * x")', "column 5: g and x cannot both be inputs"),
        ('formula("silu(g)")', "does not use u"),
        ('formula("silu(g) * u", g=2)', "g is given a value, which makes it a knob"),
        ('formula("g * v")', "unknown symbol 'v'. This formula has g, u"),
        ('formula("integral(g * u)")', "may use g or u, but not both"),
        ('formula("integral(2) * g * u")', "must use the input that it runs along"),
    ],
)
def test_a_plan_refuses_bad_input_with_its_cause(small, gates, text, message):
    with pytest.raises(InputError, match=message):
        small.plan(f"plugins={gates}", f"activations=relu,{text}")


@pytest.mark.parametrize(
    ("function", "declared", "message"),
    [
        (lambda g: g, {"kind": "gated"}, "first two arguments must be the projections"),
        (lambda g, limit=7.0: g, {"kind": "gated"}, "first two arguments must be the projections"),
        (lambda g, *, u: g, {"kind": "gated"}, "first two arguments must be the projections"),
        (lambda g, u, v: g, {"kind": "gated"}, "give v of .* a default"),
        (lambda g, u: g, {}, 'second input, write @actbench.activation.kind="gated"'),
        (lambda g, u: g, {"kind": "gated", "odd": True}, "has two inputs, so it can declare"),
    ],
)
def test_a_wrong_signature_is_refused(function, declared, message):
    with pytest.raises(InputError, match=message):
        actbench.activation(**declared)(function)
