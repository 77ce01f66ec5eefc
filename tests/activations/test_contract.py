"""Every built-in against mpmath, in every dtype."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from actbench import get_activation
from actbench.activations import ACTIVATIONS
from actbench.resolve import resolve
from tests.activations.exact import FORMULAS, GATES, TWO_INPUTS, derivatives, mp, polynorm

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
NUDGE = 3e-7
"""Near a zero crossing, and at a phase above 1,000, the error is held to what this relative change of z makes."""
SIZES = np.concatenate([np.geomspace(1e-4, 3e4, 70), np.linspace(0.11, 12.3, 40), [20.5, 21.5, 45, 57, 88, 89, 150]])
CROSSINGS = [0.751792, 0.752461, 0.751154, 1.278465, 1.192431, 1.5, np.pi / 4, np.pi / 2, np.pi]
OTHER_KNOBS = {
    "leaky_relu": [{"alpha": -0.5}],
    "prelu": [{"alpha": 3.0}],
    "elu": [{"alpha": 0.3}],
    "softplus": [{"beta": 0.1}, {"beta": 25.0}],
    "swish": [{"beta": 0.0}, {"beta": 7.0}, {"beta": -0.3}],
    "sine": [{"omega": 30.0}],
    "smooth_leaky": [{"a": 1e-4, "tau": 0.01}, {"a": 0.9, "tau": 50.0}],
    "snake": [{"alpha": 0.0}, {"alpha": 1e-3}, {"alpha": -4.3}],
    "leaky_relu2": [{"alpha": 0.0}, {"alpha": -3.0}],
    "xielu": [{"p": 25.0, "n": 0.5002}, {"p": 1e-3, "n": 40.0}],
    "dyt": [{"alpha": 3.0}, {"alpha": -0.05}],
    "derf": [{"alpha": 2.0, "shift": 0.25}],
    "xiprelu": [{"p": 25.0, "n": 0.2}],
    "rational": [{"a0": -0.5, "a3": 0.0, "a5": -0.125, "b1": 0.0, "b2": -2.0, "b4": -0.5}],
    "polyrelu": [{"w0": 0.0, "w1": 2.0, "w2": 0.01, "b": 0.5}],
}
POINTWISE = [name for name, entry in ACTIVATIONS.builtin.items() if entry.kind == "pointwise"]


def inputs(dtype):
    z = np.concatenate([SIZES, CROSSINGS]).astype(jnp.dtype(dtype))
    return np.concatenate([z[z != 3], -z[z != 3]])


def hold(got, true, change, z, dtype, frequency=0):
    """`change` is the derivative of `true` in z, and `frequency` that of a periodic function's phase."""
    info, got, z = jnp.finfo(dtype), np.asarray(got, np.float64), z.astype(np.float64)
    overflows = np.abs(true) > float(info.max) * (1 + float(info.eps))
    assert (got[overflows] == np.sign(true[overflows]) * np.inf).all()
    reach = np.minimum(0.01 * np.abs(z), 0.5 / frequency) if frequency else 0.01 * np.abs(z) * (np.abs(z) < 5)
    excused = (np.abs(true) < reach * np.abs(change)) | (frequency * np.abs(z) > 1000)
    allowed = TOLERANCES[dtype] * np.abs(true) + np.where(excused, NUDGE * np.abs(z * change), 0)
    floor = max(1e-25, float(info.tiny))
    wrong = ~overflows & ~(np.abs(got - true) <= np.where(np.abs(true) < floor, np.maximum(allowed, floor), allowed))
    assert not wrong.any(), list(zip(z[wrong], got[wrong], true[wrong], strict=True))[:5]


@functools.cache
def exact(name, knobs, dtype):
    formula = functools.partial(FORMULAS[name], **{key: mp.mpf(float(np.float32(k))) for key, k in knobs})
    return np.array([derivatives(formula, float(z)) for z in inputs(dtype)]).T


@pytest.mark.parametrize("name", POINTWISE)
def test_values_and_slopes(name):
    activation = resolve(name)

    @jax.jit
    def evaluate(arrays, knobs):
        def value_and_slope(z):
            value, backward = jax.vjp(lambda z: activation(z, **knobs), z)
            return value, *backward(jnp.ones_like(z))

        return jax.tree.map(value_and_slope, arrays)

    arrays = {dtype: inputs(dtype) for dtype in TOLERANCES}
    assert bool(activation.knobs) == (name in OTHER_KNOBS)
    for knobs in [{}, *OTHER_KNOBS.get(name, [])]:
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            results = evaluate(arrays, jax.tree.map(np.float32, {**activation.knobs, **knobs}))
        frequency = abs(*{**activation.knobs, **knobs}.values()) if name in ("sine", "snake") else 0
        for dtype, (value, slope) in results.items():
            true = exact(GATES.get(name, name), tuple(knobs.items()), dtype)
            assert value.dtype == slope.dtype == jnp.dtype(dtype)
            hold(value, true[0], true[1], arrays[dtype], dtype, frequency)
            hold(slope, true[1], true[2], arrays[dtype], dtype, frequency)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_softmax_and_every_entry_of_its_jacobian(dtype):
    assert set(ACTIVATIONS.builtin) - set(POINTWISE) == {"softmax", "polynorm", *TWO_INPUTS}
    rows = np.outer(np.geomspace(1e-4, 3e4, 40), [1, -0.3, 0.8, 0.999]).astype(jnp.dtype(dtype))
    rows, softmax = np.concatenate([rows, -rows]), get_activation("softmax")
    values, jacobians = jax.jit(jax.vmap(lambda z: (softmax(z), jax.jacrev(softmax)(z))))(rows)
    for z, value, jacobian in zip(rows, np.asarray(values), np.asarray(jacobians), strict=True):
        e = [mp.exp(float(x)) for x in z]
        p = [x / sum(e) for x in e]
        true = [[p[i] * ((i == j) - p[j]) for j in range(4)] for i in range(4)]
        hold(value, np.array(p, float), 0, z, dtype)
        hold(jacobian.ravel(), np.array(true, float).ravel(), 0, np.tile(z, 4), dtype)


@pytest.mark.parametrize("name", TWO_INPUTS)
def test_values_and_both_slopes_of_two_inputs(name):
    activation, held = resolve(name), (-9.0, 0.75)

    @jax.jit
    def evaluate(g, u):
        value, backward = jax.vjp(activation, g, u)
        return value, *backward(jnp.ones_like(value))

    for dtype, axis, other in itertools.product(TOLERANCES, (0, 1), held):
        z, order = inputs(dtype)[inputs(dtype).astype(float) ** 2 != 49], -1 if axis else 1
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            value, *slopes = evaluate(*(z, np.full_like(z, other))[::order])

        def section(z, other=other, order=order):
            return TWO_INPUTS[name](*(z, mp.mpf(other))[::order])

        true = np.array([derivatives(section, float(x)) for x in z]).T
        assert value.dtype == slopes[axis].dtype == jnp.dtype(dtype)
        hold(value, true[0], true[1], z, dtype)
        hold(slopes[axis], true[1], true[2], z, dtype)


@pytest.mark.parametrize("name", ["clamped_swiglu", "situ_glu"])
def test_knobs_of_two_inputs_and_their_derivatives(name):
    activation, (g, u) = resolve(name), np.float32([[-3, -0.4, 1.2, 9], [0.3, -8, 5, -1.5]])
    knobs = dict(zip(activation.knobs, (2.5, 0.75), strict=True))
    total, slopes = jax.jit(jax.value_and_grad(lambda knobs: activation(g, u, **knobs).sum()))(knobs)
    for key in knobs:

        def true(value, key=key):
            return sum(TWO_INPUTS[name](*map(mp.mpf, pair), **knobs | {key: value}) for pair in np.c_[g, u].tolist())

        assert (total, slopes[key]) == pytest.approx(derivatives(true, knobs[key])[:2], rel=1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_polynorm_and_its_jacobian_relative_to_their_largest_entries(dtype):
    """Its powers have either sign, so a single entry can cancel to any degree."""
    knobs, largest = {"w0": 0.5, "w1": -0.25, "w2": 1.5, "b": 0.125}, min(1e20, float(jnp.finfo(dtype).max))
    rows = np.outer([0, *np.geomspace(1e-4, largest, 16)], [1, -0.3, 0.8, -0.999]).astype(jnp.dtype(dtype))
    function = functools.partial(resolve("polynorm"), **knobs)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.jit(jax.vmap(lambda z: (function(z), jax.jacrev(function)(z))))(rows)
    assert {result.dtype for result in results} == {jnp.dtype(dtype)}
    for z, *got in zip(rows.astype(float).tolist(), *map(np.asarray, results), strict=True):

        def output(i, j, x, z=z):
            return polynorm([*z[:j], x, *z[j + 1 :]], **knobs)[i]

        jacobian = [[derivatives(functools.partial(output, i, j), z[j])[1] for j in range(4)] for i in range(4)]
        for found, true in zip(got, (np.array(polynorm(z, **knobs), float), np.array(jacobian)), strict=True):
            allowed = max(TOLERANCES[dtype] * np.abs(true).max(), float(jnp.finfo(dtype).tiny))
            assert np.abs(found.astype(float) - true).max() <= allowed


@pytest.mark.parametrize("name", OTHER_KNOBS)
def test_derivatives_in_knobs_that_differ_by_channel(name):
    activation, z = resolve(name), np.array([[-7.5, -0.3, 2.0], [0.6, 3.0, -2.0]], np.float32)
    knobs = {key: np.float32([1, 0.5, 0.25]) * value for key, value in activation.knobs.items()}
    with jax.numpy_rank_promotion("raise"):
        got = jax.jit(jax.grad(lambda knobs: activation(z, **knobs).sum()))(knobs)
    for key in knobs:
        for channel in range(3):
            here = {other: mp.mpf(float(values[channel])) for other, values in knobs.items()}

            def total(value, here=here, key=key, channel=channel):
                return sum(FORMULAS[name](mp.mpf(float(x)), **{**here, key: value}) for x in z[:, channel])

            assert got[key][channel] == pytest.approx(derivatives(total, here[key])[1], rel=1e-4)


@pytest.mark.parametrize("unit", [*GATES, "gated(mish)"])
def test_a_gated_unit_multiplies_its_gate_by_the_other_projection(unit):
    gate = FORMULAS[GATES.get(unit, "mish")]
    got = jax.jit(get_activation(unit))(np.float32([-1.5, 0.7]), np.float32([2, -3]))
    assert np.allclose(got, [float(2 * gate(mp.mpf(-1.5))), float(-3 * gate(mp.mpf(0.7)))], rtol=1e-5)


def test_known_traps():
    @jax.jit
    def traps(zero):
        def at(name, z, dtype="float32"):
            return jax.value_and_grad(get_activation(name))((zero + z).astype(dtype))

        snake = jax.value_and_grad(lambda alpha: resolve("snake")(zero + 2, alpha=alpha))(zero)
        return {
            "relu at 0": (at("relu", 0), (0, 0)),
            "softplus at 0": (at("softplus", 0), (np.log(2), 0.5)),
            "smooth_leaky at 0": (at("smooth_leaky", 0, "bfloat16"), (0, 0.55078125)),
            "mish at 0": (at("mish", 0), (0, 0.6)),
            "softplus past a threshold": (at("softplus(beta=0.1)", 30), (30.48587, 0.952574)),
            "snake at its pole": (snake, (2, 4)),
            "twenty sigmoids": (at("sigmoid", 0)[1] ** 20, 9.09495e-13),
            "sigmoid's tail": ((at("sigmoid", 5)[1], at("sigmoid", 10)[1]), (0.00664806, 4.53958e-5)),
            "two gelus": ((at("gelu", 1)[0], at("gelu_tanh", 1)[0]), (0.841345, 0.841192)),
        }

    for name, (got, true) in traps(np.float32(0)).items():
        assert np.allclose(np.array(got, float), np.array(true, float), rtol=2e-6, atol=0), name


def test_the_usual_forms_would_not_pass():
    z = inputs("float32")
    true = exact("elu", (), "float32")
    with pytest.raises(AssertionError):
        hold(jnp.where(z > 0, 1, jnp.expm1(z) + 1), true[1], true[2], z, "float32")
