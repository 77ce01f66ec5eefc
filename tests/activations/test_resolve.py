import json
import math

import jax
import numpy as np
import pytest

import actbench
from actbench import InputError, get_activation
from actbench.activations import Knob, describe_catalogue, sample_shape
from actbench.lab.gaussian import second_moment
from actbench.resolve import resolve

pytestmark = pytest.mark.usefixtures("plugin")
SPELLINGS = [
    ["swiglu", "gated(silu)", "gated('silu')"],
    ["silu"],
    ["prelu", "leaky_relu(alpha=0.25, learn=True)"],
    ["prelu(per_channel=True)"],
    ["prelu(learn=False)", "leaky_relu(alpha=0.25)"],
    ["swish(beta=0)", "swish(beta=-0.0)"],
    ["gated(swish(beta=2))", "gated(swish, beta=2.0)"],
    ["smooth_leaky", "smooth_leaky(tau=1, a=0.1)"],
    ["keywords", "keywords(a=1.0, n=2.0, negate=False, cap=None)"],
    ["keywords(n=3)"],
    ["keywords(inner=sin)", "keywords(inner='sin')"],
    ["keywords(cap=2)"],
]


def test_an_identity_is_shared_by_spellings_and_by_nothing_else():
    identities = [{json.dumps(resolve(text).identity, sort_keys=True) for text in group} for group in SPELLINGS]
    assert [len(group) for group in identities] == [1] * len(SPELLINGS)
    assert len(set.union(*identities)) == len(SPELLINGS)


def test_keywords_of_every_type_reach_a_plugin():
    activation, z = resolve("keywords(a=0.5, n=3, times=2, negate=True, inner=sin, cap=0.1)"), np.float32([-1, 2])
    assert activation.knobs == {"a": 0.5}
    assert activation.can_trace(activation.knobs)
    assert np.allclose(activation(z), np.minimum(-0.5 * np.sin(np.sin(z)) ** 3, 0.1))
    branching = resolve("branching")
    assert not branching.can_trace(branching.knobs)


def test_a_plugin_keeps_the_dtype_under_float32_knobs():
    z = jax.ShapeDtypeStruct((2, 3), "bfloat16")
    assert jax.eval_shape(resolve("tempered"), z, tau=np.ones(3, np.float32)).dtype == "bfloat16"


def test_a_function_that_mixes_channels_is_measured_as_a_vector_activation():
    assert second_moment(resolve("centred"), 4) == pytest.approx(3 / 4, rel=0.01)


def test_get_activation_takes_lists_and_integers_and_needs_both_halves_of_a_gated_unit():
    assert get_activation("leaky_relu(alpha=0.5)")([-1, 2]).tolist() == [-0.5, 2]
    with pytest.raises(InputError, match="both projections"):
        get_activation("swiglu")(np.ones(4))


def test_a_recipe_belongs_to_the_function_alone():
    recipes = [resolve(text).definition.recipe for text in ("selu", "sine", "gated(selu)")]
    assert [(r.init, r.alpha_dropout) for r in recipes] == [("lecun", True), ("siren", False), (None, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gelo", "Did you mean 'gelu'"),
        ("smooth_leaky(a=1)", "0 < a < 1"),
        ("smooth_leaky(tau=0)", "tau > 0"),
        ("smooth_leaky(tau=1e-60)", "does not fit float32"),
        ("smooth_leaky(a=0.999999999)", "too near its bound"),
        ("smooth_leaky(tau=1e-5, learn=True)", "a learned tau must start"),
        ("smooth_leaky(tua=2)", "Did you mean 'tau'"),
        ("swish(beta=1e999)", "any finite beta"),
        ("elu(alpha=True)", "must be a number"),
        ("elu(0.5)", r"as in elu\(alpha=1\)"),
        ("relu(learn=True)", "no knobs to learn"),
        ("swish(learn=1)", "True or False"),
        ("swish(per_channel=True)", "needs learn=True"),
        ("gated", "takes one activation"),
        ("gated(swiglu)", "already a gated unit"),
        ("keywords(negate=2)", "same type as its default"),
        ("branching(learn=True)", "cannot learn its knobs"),
        ("doubling", r"changes the shape, from \(3, 8\) to \(3, 16\)"),
        ("with_if", r"plugin.py, line \d+\) cannot be traced"),
        ("with_numpy", "cannot be traced"),
        ("raising", r"line \d+\) raised KeyError"),
        ("silent", "must return one array, not NoneType"),
    ],
)
def test_bad_input_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        resolve(text)


@pytest.mark.parametrize(
    ("function", "declared", "message"),
    [
        (lambda z, a: z, {}, "give a of .* a default"),
        (lambda z, learn=1.0: z, {}, "Rename"),
        (lambda z, a=2.0: z, {"ranges": {"a": (0, 1)}}, "the default of a"),
        (lambda z, a=2.0: z, {"ranges": {"b": (0, 1)}}, "knob 'b'"),
        (lambda z, a=2.0: z, {"ranges": {"a": 3}}, r"\(low, high\)"),
        (lambda z: z, {"monotone": True}, "Did you mean 'monotonic'"),
        (lambda z: z, {"slope_bounds": 1}, r"\(low, high\)"),
    ],
)
def test_a_bad_declaration_names_its_cause(function, declared, message):
    with pytest.raises(InputError, match=message):
        actbench.activation(**declared)(function)


@pytest.mark.parametrize("ends", [(0, 1), (-3, 40), (0, math.inf), (1e4, math.inf), (-math.inf, 2), ()])
def test_a_learned_knob_starts_where_it_is_given_and_never_leaves_its_range(ends):
    knob = Knob(0, *ends)
    start = np.float32(np.clip([-500, 0.01, 0.5, 2e4], knob.low + 0.1, knob.high - 0.1))
    there_and_back, ends = jax.jit(lambda x, raw: (knob.constrain(knob.unconstrain(x)), knob.constrain(raw)))(
        start, np.float32([-1e30, -100, 100, 1e30])
    )
    assert np.allclose(there_and_back, start, rtol=1e-4)
    assert all(knob.low < value < knob.high for value in ends.tolist())


def test_listings_and_shapes_are_plain_data():
    rows = {row["name"]: row for row in describe_catalogue()}
    assert rows["smooth_leaky"]["knobs"] == "a=0.1 (0 < a < 1), tau=1 (tau > 0)"
    assert [rows[name]["kind"] for name in ("geglu", "centred", "kinked")] == ["gated", "vector", "pointwise"]
    shape = sample_shape(resolve("logarithm"))
    assert (shape.value[0], shape.value[-1], shape.slope[-1]) == (None, pytest.approx(math.log(5), 1e-5), 0.2)
