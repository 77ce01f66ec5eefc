import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from actbench import InputError, get_activation
from actbench.activations.curve import Curve
from actbench.lab import check, vet
from actbench.resolve import resolve
from scripts.support.exact import exact, integral

pytestmark = pytest.mark.usefixtures("quick_compilation")
Z = np.array([-200, -60, -20, -3, -0.7, -1e-3, 1e-3, 0.4, 2.5, 20, 60, 200], np.float32)


def value_and_slope(text, z=Z):
    return jax.jit(jax.vmap(jax.value_and_grad(get_activation(text))))(z)


@pytest.mark.parametrize(
    "text",
    [
        "log(1 + exp(z))",
        "1 / (1 + exp(-z))",
        "3 / (2 + 5 * exp(z))",
        "exp(z) / (exp(z) + 1)",
        "exp(-z) / (1 + exp(-z))^2",
        "(exp(z) - exp(-z)) / (exp(z) + exp(-z))",
        "(1 - e^(-2 * z)) / (1 + e^(-2 * z))",
        "log((1 + exp(z)) / 2)",
        "log(exp(2 * z) + 3 * exp(-z))",
        "log(cosh(z))",
        "log(sigmoid(z))",
        "1 - tanh(z)^2",
        "1 - sigmoid(z)",
        "Phi(z) - 0.5",
        "1 - erf(z / 9)",
        "sqrt(1 + z^2) - 1",
        "1 - cos(z / 64)",
        "0.5 * z * (1 + tanh(sqrt(2 / pi) * (z + 0.044715 * z^3)))",
        "z * tanh(exp(z))",
        "z if z > 0 else exp(z) - 1",
        "(z > 0) * z + (z <= 0) * (z > -9) * cos(1) * (exp(z) - 1)",
        "sqrt(z) if z > 0 else -log(1 - z)",
        "sqrt(max(z, 0)) + abs(z)^1.5",
    ],
)
def test_the_usual_spellings_keep_their_tails_and_their_slopes(text):
    function = exact(text)
    with mp.workdps(300):
        expected = [[float(f(mp.mpf(z))) for z in Z.tolist()] for f in (function, lambda z: mp.diff(function, z))]
    np.testing.assert_allclose(value_and_slope(f'formula("{text}")'), expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("formula", "builtin"),
    [
        ('formula("z / (1 + exp(-z))")', "silu"),
        ('formula("x * tanh(ln(1 + e^x))")', "mish"),
        ('formula("log(1 + exp(z))")', "softplus"),
        ('formula("0.5 * z * (1 + erf(z / sqrt(2)))")', "gelu"),
        ('formula("z * sigmoid(beta * z)", beta=1.5)', "swish(beta=1.5)"),
    ],
)
def test_a_formula_for_a_builtin_gives_its_very_numbers(formula, builtin):
    np.testing.assert_array_equal(value_and_slope(formula), value_and_slope(builtin))


def test_corners_that_cancel_do_so_in_the_slope():
    zero = np.zeros(1, np.float32)
    assert value_and_slope('formula("max(z, 0) + log1p(exp(-abs(z)))")', zero)[1] == 0.5
    assert value_and_slope('formula("relu(z) - relu(-z)")', zero)[1] == 1


@pytest.mark.parametrize("text", ["z if z > 0 else 0", "sign(z)", "max(0, z)", "(z > 0) * 2", "1 if z != 0 else 0"])
def test_no_branch_hides_nan(text):
    assert jnp.isnan(get_activation(f'formula("{text}")')(jnp.nan))


def test_half_precision_is_computed_in_float32_and_returned_as_it_came():
    result = get_activation('formula("z^4 / (1 + z^4)")')(jnp.float16(300))
    assert (result.dtype, float(result)) == (jnp.float16, 1.0)


def test_a_knob_gets_no_gradient_from_an_unused_branch():
    activation = resolve('formula("z^p if z > 0 else a * sqrt(-z)", p=1.5, a=2, learn=True, per_channel=True)')
    z, knobs = jnp.array([[-4.0, 4.0]]), {"a": jnp.full(2, 2.0), "p": jnp.full(2, 1.5)}
    slopes = jax.grad(lambda knobs: activation(z, **knobs).sum())(knobs)
    np.testing.assert_allclose([slopes["a"], slopes["p"]], [[2, 0], [0, 8 * np.log(4)]], rtol=1e-6)


def test_a_knob_keeps_to_its_own_range_and_to_that_of_the_function_it_is_passed_to():
    knobs = resolve('formula("a * elu(z, b)", a=0.5, b=1, ranges={"a": (0, 1), "b": (None, 3)})').definition.knobs
    assert [(knob.low, knob.high) for knob in knobs.values()] == [(0, 1), (0, 3)]


def test_identity_ignores_spelling_and_names_but_nothing_that_decides_numbers():
    def identity(arguments):
        return str(resolve(f"formula({arguments})").identity)

    same = [
        '"z*tanh(a*z)^2", a=1',
        '" (x) * tanh(a * x) ** 2.0", a=1.0, name="b"',
        '"z*tanh(a*z)^2", a=1, ranges={"a": (0, 2)}',
    ]
    others = ['"z*tanh(a*z)^3", a=1', '"z*tanh(a*z)^2", a=1.5', *(f"{text}, learn=True" for text in same[::2])]
    assert len(set(map(identity, same))) == 1
    assert len(set(map(identity, [same[0], *others]))) == 5


def test_planning_warns_of_a_formula_with_a_hole():
    (warning,) = vet(resolve('formula("sin(z) / z")'))
    assert warning.startswith("sin(z) / z: the value at z = 0 is nan")


@pytest.mark.slow
def test_a_piecewise_formula_passes_the_whole_checker():
    text = 'formula("sqrt(1 + z) - 1 if z > 0 else a * (exp(z) - 1)", a=0.5, learn=True, ranges={"a": (0, 2)})'
    assert check(resolve(text)).findings == ()


def test_a_numerical_integral_has_its_slope_for_a_derivative_and_is_right_far_out():
    slope = "sigmoid(z / a)^3 if z < 0.3 else 1 + exp(-z^2)"
    z = np.array([-1e30, -9, -1e-4, 0, 1e-20, 0.2999, 0.3001, 5, 1e4, 1e30], np.float32)
    values, slopes = value_and_slope(f'formula("integral({slope})", a=2)', z)
    function = exact(slope, a=2)
    np.testing.assert_allclose(values, integral(function, z.tolist(), [0.3]), rtol=1e-6)
    np.testing.assert_allclose(slopes, [float(function(mp.mpf(x))) for x in z.tolist()], rtol=1e-6)


def test_a_numerical_integral_learns_its_knob_away_from_where_it_started():
    curve, z = Curve(resolve('formula("integral(exp(-a * z^2))", a=1, learn=True)')).at(a=4.0), np.array([-50, -0.4, 2])

    def true(z, a):
        return mp.sqrt(mp.pi / a) / 2 * mp.erf(mp.sqrt(a) * z)

    np.testing.assert_allclose(curve.value(z), [float(true(x, 4)) for x in z], rtol=1e-9)
    np.testing.assert_allclose(
        curve.derivative(z, ("a",)), [float(mp.diff(true, (x, 4), (0, 1))) for x in z], rtol=1e-7
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('"integral(1 / z)"', "no integral beyond z = 0:"),
        ('"integral(1 / (z - 0.7)^2)"', "no integral beyond z = 0.7:"),
        ('"integral(sqrt(z + 2))"', "no integral beyond z = -2:"),
        ('"integral(z > a)", a=1, learn=True', "move a break"),
    ],
)
def test_an_integral_that_would_be_wrong_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        resolve(f"formula({arguments})")
