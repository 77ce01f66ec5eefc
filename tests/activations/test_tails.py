"""Every built-in's value, slope and second derivative against mpmath in both tails, and its limits at infinity."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from actbench import get_activation
from actbench.resolve import resolve
from tests.activations.exact import FORMULAS, GATES, TWO_INPUTS, mp, polynorm
from tests.activations.test_contract import OTHER_KNOBS, POINTWISE

BOUNDS = {"float64": (1e-12, 1e-15, 1e-280), "float32": (1e-4, 3e-7, 1e-25), "bfloat16": (2e-2, 3e-7, 1e-25)}
"""The relative error, the relative change of z whose effect is allowed beside it, and the least result that counts."""
SIZES = np.concatenate([np.geomspace(1e-4, 3e4, 24), [0.7, 1.5, 2.25, 4, 5, 6, 8, 10, 12, 17, 21, 22, 30, 55, 90, 300]])
SIZES = SIZES.astype(jnp.bfloat16).astype(float)  # Every dtype holds these exactly.
Z = np.concatenate([SIZES, -SIZES])
INF = math.inf
LIKE_RELU = ((0, 0, 0), (INF, 1, 0))
LIMITS = {
    **dict.fromkeys(("relu", "softplus", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "swish", "mish"), LIKE_RELU),
    **dict.fromkeys(("hard_swish", "leaky_relu(alpha=0)", "softplus(beta=25)", "swish(beta=1e-3)"), LIKE_RELU),
    **dict.fromkeys(("identity", "snake(alpha=0)"), ((-INF, 1, 0), (INF, 1, 0))),
    **dict.fromkeys(("step", "sigmoid"), ((0, 0, 0), (1, 0, 0))),
    **dict.fromkeys(("tanh", "dyt", "derf"), ((-1, 0, 0), (1, 0, 0))),
    "leaky_relu": ((-INF, 0.01, 0), (INF, 1, 0)),
    "leaky_relu(alpha=-0.5)": ((INF, -0.5, 0), (INF, 1, 0)),
    "prelu": ((-INF, 0.25, 0), (INF, 1, 0)),
    "elu": ((-1, 0, 0), (INF, 1, 0)),
    "selu": ((-1.7580993, 0, 0), (INF, 1.0507010, 0)),
    "swish(beta=0)": ((-INF, 0.5, 0), (INF, 0.5, 0)),
    "swish(beta=-2)": ((-INF, 1, 0), (0, 0, 0)),
    "smooth_leaky": ((-INF, 0.1, 0), (INF, 1, 0)),
    "relu2": ((0, 0, 0), (INF, INF, 2)),
    "leaky_relu2": ((INF, -INF, 0.5), (INF, INF, 2)),
    "leaky_relu2(alpha=0)": ((0, 0, 0), (INF, INF, 2)),
    "xielu": ((INF, -0.3, 0), (INF, INF, 1.6)),
    "xiprelu": ((INF, -INF, 1.6), (INF, INF, 1.6)),
    "rational": ((-INF, 0.7230039, 0), (INF, 0.7230039, 0)),
    "polyrelu": ((0, 0, 0), (INF, INF, INF)),
    "polyrelu(w0=0)": ((0, 0, 0), (INF,)),
    "snake": ((-INF,), (INF,)),
    "sine": ((), ()),
    'formula("z * sigmoid(z)")': LIKE_RELU,
    'formula("softplus(z) - log(2)")': ((-math.log(2), 0, 0), (INF, 1, 0)),
}
"""The limits of the value, the slope and the second derivative at -inf and at inf, as far as they exist."""


def reverse(function):
    return lambda z: jax.vjp(function, z)[1](jnp.ones_like(z))[0]


def forward(function):
    return lambda z: jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def three(function, z, mode=reverse):
    return jnp.stack([function(z), mode(function)(z), mode(mode(function))(z)])


def exact(formula, inputs):
    """The value and three derivatives, with enough digits that the textbook form keeps 1e-280 beside 1."""
    with mp.workdps(400):
        h, rows = mp.mpf(2) ** -80, []
        for z in inputs:
            a, b, c, d = (formula(mp.mpf(float(z)) + k * h) for k in (-1, 0, 1, 2))
            rows.append([b, (c - a) / (2 * h), (c - 2 * b + a) / h**2, (d - 3 * c + 3 * b - a) / h**3])
    return np.array(rows, float).T


def hold(got, true, dtype, z=Z):
    tolerance, nudge, floor = BOUNDS[dtype]
    got, true, change = np.asarray(got, float), true[:-1], true[1:]
    wrong = ~(np.abs(got - true) <= np.maximum(tolerance * np.abs(true) + nudge * np.abs(z * change), floor))
    assert not wrong.any(), [(dtype, order, z[at], got[order, at], true[order, at]) for order, at in np.argwhere(wrong)]


@pytest.mark.parametrize("name", [name for name in POINTWISE if name not in GATES])
@pytest.mark.slow
def test_value_slope_and_second_derivative(name):
    activation = resolve(name)
    evaluate = jax.jit(lambda z, knobs: three(functools.partial(activation, **knobs), z))
    for knobs in [{}, *OTHER_KNOBS.get(name, [])]:
        knobs = {key: float(np.float32(knob)) for key, knob in {**activation.knobs, **knobs}.items()}
        true = exact(functools.partial(FORMULAS[name], **{key: mp.mpf(knob) for key, knob in knobs.items()}), Z)
        for dtype in BOUNDS:
            with jax.enable_x64(dtype == "float64"):
                hold(evaluate(Z.astype(jnp.dtype(dtype)), knobs), true, dtype)


@pytest.mark.parametrize("name", GATES)
def test_a_gated_unit_in_forward_mode(name):
    got = jax.jit(lambda g: three(lambda g: get_activation(name)(g, jnp.full_like(g, -2)), g, forward))(np.float32(Z))
    hold(got, -2 * exact(FORMULAS[GATES[name]], Z), "float32")


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("order", [1, -1], ids=["g", "u"])
@pytest.mark.parametrize("name", TWO_INPUTS)
def test_two_inputs_along_each_and_at_infinity(name, order):
    activation, z = resolve(name), np.array([*Z, -INF, INF, np.nan])
    evaluate = jax.jit(lambda z: three(lambda z: activation(*(z, jnp.full_like(z, 1.5))[::order]), z))

    def section(z):
        return TWO_INPUTS[name](*(z, mp.mpf(1.5))[::order])

    true, ends = exact(section, Z), exact(section, [-1e6, 1e6])[:3]
    ends[np.abs(ends) > 1e5] *= INF
    for dtype in BOUNDS:
        with jax.enable_x64(dtype == "float64"):
            got = np.asarray(evaluate(z.astype(jnp.dtype(dtype))), float)
        hold(got[:, :-3], true, dtype)
        np.testing.assert_allclose(got[:, -3:-1], ends, rtol=BOUNDS[dtype][0])
        assert np.isnan(got[0, -1])


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("channel", [0, 1])
def test_polynorm_along_one_channel_and_at_infinity(channel):
    """Far out its derivatives are differences of terms of size z^-order, so their error is held to that size."""

    def output(z):
        return get_activation("polynorm")(jnp.stack([z, jnp.full_like(z, 0.5), jnp.full_like(z, -1)], -1))[:, channel]

    true = exact(lambda z: polynorm([z, 0.5, -1])[channel], [*Z, -1e30, 1e30])[:3]
    size = np.abs(true[:, :-2]) + np.maximum(np.abs(Z), 1) ** -np.arange(3)[:, None]
    for dtype, (tolerance, _, _) in BOUNDS.items():
        with jax.enable_x64(dtype == "float64"):
            got = np.asarray(jax.jit(lambda z: three(output, z))(np.array([*Z, -INF, INF], jnp.dtype(dtype))), float)
        assert (np.abs(got[:, :-2] - true[:, :-2]) <= tolerance * size).all()
        np.testing.assert_allclose(got[:, -2:], true[:, -2:], rtol=tolerance, atol=1e-25)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channel", [0, 1])
def test_softmax_along_one_channel(channel, dtype):
    def output(z):
        return get_activation("softmax")(jnp.stack([z, 0 * z + 0.5, 0 * z - 1], axis=-1))[:, channel]

    true = exact(lambda z: mp.exp([z, 0.5][channel]) / (mp.exp(z) + mp.exp(0.5) + mp.exp(-1)), Z)
    with jax.enable_x64(dtype == "float64"):
        hold(jax.jit(lambda z: three(output, z))(Z.astype(dtype)), true, dtype)


@pytest.mark.parametrize("text", ["log(cosh(z))", "z * tanh(log(1 + exp(z)))", "1 / (1 + exp(-z))", "1 - tanh(z)^2"])
def test_a_formula_keeps_the_tails_of_its_second_derivative(text):
    names = {name: getattr(mp, name) for name in ("log", "cosh", "tanh", "exp")}
    true = exact(eval(f"lambda z: {text.replace('^', '**')}", names), Z)
    hold(jax.jit(lambda z: three(get_activation(f'formula("{text}")'), z))(np.float32(Z)), true, "float32")


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "swish", "mish"])
def test_a_loss_on_second_derivatives_has_the_right_gradient(name):
    z = np.float32([-9, -2, -0.3, 0, 0.6, 3, 9])
    got = jax.jit(reverse(forward(reverse(get_activation(name)))))(z)
    np.testing.assert_allclose(got, exact(FORMULAS[name], z)[3], rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize("beta", [0.0, 1.5])
def test_a_loss_on_the_slope_has_the_right_gradient_in_a_knob(beta):
    z, swish = np.float32([-30, -1, 0.5, 12]), resolve("swish")
    got = jax.jit(jax.jacrev(lambda beta: reverse(lambda z: swish(z, beta=beta))(z)))(beta)
    true = [float(mp.diff(FORMULAS["swish"], (float(x), beta), (1, 1))) for x in z]
    np.testing.assert_allclose(got, true, rtol=1e-4)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("text", LIMITS)
@pytest.mark.slow
def test_limits_at_infinity_and_nan_stays_nan(text):
    function = get_activation(text)
    with jax.enable_x64():
        z = [np.array([-INF, INF, np.nan], jnp.dtype(dtype)) for dtype in (*BOUNDS, "float16")]
        results = jax.jit(lambda arrays: [three(function, z) for z in arrays])(z)
    for result in results:
        *ends, at_nan = np.asarray(result, float).T
        assert np.isnan(at_nan[0])
        for got, true in zip(ends, LIMITS[text], strict=True):
            np.testing.assert_allclose(got[: len(true)], true, rtol=max(1e-6, float(jnp.finfo(result.dtype).eps)))


def test_the_limits_cover_the_catalogue():
    assert set(POINTWISE) - set(LIMITS) == set(GATES)


def test_softmax_at_infinity():
    softmax, rows = get_activation("softmax"), np.float32([[INF, 0, -INF], [-INF, 2, 2]])
    np.testing.assert_array_equal(softmax(rows), [[1, 0, 0], [0, 0.5, 0.5]])
    jacobians = [np.zeros((3, 3)), [[0, 0, 0], [0, 0.25, -0.25], [0, -0.25, 0.25]]]
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.jacrev(softmax)))(rows), jacobians)
    assert np.isnan(softmax(np.float32([[INF, INF, 0], [-INF, -INF, -INF], [np.nan, 0, 1]]))).all()


def test_the_usual_mish_would_not_pass():
    assert jax.grad(jax.grad(get_activation("mish")))(12.0) == pytest.approx(-3.322e-9, rel=1e-3)
    with pytest.raises(AssertionError):
        hold(jax.jit(lambda z: three(jax.nn.mish, z))(np.float32(Z)), exact(FORMULAS["mish"], Z), "float32")
