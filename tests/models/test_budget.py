"""Counts, against hand calculations, and the matching of budgets."""

import jax
import jax.numpy as jnp
import pytest

from actbench.errors import InputError
from actbench.models import Network
from actbench.models.budget import count, nearest
from actbench.models.flops import flops, operations, uncounted
from tests.models.building import matched, model_config, normal

NANOGPT = "transformer(width=128, depth=4, heads=4, hidden=512, context=64, bias=False)"
MNIST1D_CNN = "cnn(width=25, depth=3, kernel=(5, 3, 3), padding=1, growth=1)"


# Multiply-adds per example: those of the layer that reads the input, which needs no gradient, then all others.
@pytest.mark.parametrize(
    ("model", "in_shape", "out_dim", "params", "first", "others"),
    [
        ("linear", (40,), 10, 410, 400, 0),
        ("mlp(width=100, depth=2, skip=True)", (40,), 10, 15_210, 4000, 10_000 + 1000),
        ("mlp(width=(5, 3), norm=batch)", (4,), 2, (20 + 10) + (15 + 6) + 8, 20, 15 + 6),
        (MNIST1D_CNN, (40,), 10, 5210, 19 * 5 * 25, (10 + 5) * 3 * 25 * 25 + 1250),
        ("cnn(width=4)", (7, 5, 3), 2, 112 + 296 + 66, 12 * 27 * 4, 4 * 36 * 8 + 32 * 2),
        ("resmlp(width=8, depth=1, norm=rms)", (3,), 2, 32 + 288 + 264 + 16 + 18, 24, 2 * 256 + 16),
        (
            "resnet(width=2, depth=2)",
            (10,),
            3,
            (6 + 4) + 2 * (12 + 4) + (8 + 8) + (24 + 8) + (48 + 8) + 15,
            10 * 6,
            10 * 2 * 12 + 5 * (8 + 24 + 48) + 12,
        ),
        (
            "vit(width=8, depth=1, heads=2, hidden=16)",
            (4, 6, 1),
            3,
            40 + 48 + (216 + 72) + (144 + 136) + 3 * 16 + 27,
            6 * 32,
            6 * (256 + 256) + 2 * 6 * 6 * 8 + 24,
        ),
        (NANOGPT, (64,), 65, 804_096, 0, 64 * (4 * (12 * 128**2 + 2 * 64 * 128) + 128 * 65)),
    ],
)
def test_counts_match_hand_calculations(model, in_shape, out_dim, params, first, others):
    counts = count(Network(model_config(model, "relu", in_shape, out_dim)), 5)
    assert (counts.params, counts.flops) == (params, 2 * 5 * (2 * first + 3 * others))


def test_resnet_20_has_its_known_size():
    assert Network(model_config("resnet(width=16, depth=9)", in_shape=(32, 32, 3))).size == 272_474


def test_a_loop_is_counted_once_per_trip():
    def products(x, kernels):
        return jax.lax.scan(lambda x, kernel: (x @ kernel, None), x, kernels)[0]

    assert flops(jax.make_jaxpr(products)(normal(4, 32), normal(8, 32, 32)).jaxpr) == 65_536
    unbounded = jax.make_jaxpr(lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x))(jnp.eye(2))
    assert uncounted(operations(unbounded.jaxpr)) == ("while_loop",)


@pytest.mark.parametrize(
    ("arguments", "hidden", "gated", "plain", "rest"),
    [
        ("width=64, hidden=256, bias=False", 171, 3 * 64 * 171, 2 * 64 * 256, 52 * 64),
        ("width=64, hidden=256", 170, 194 * 170 + 64, 129 * 256 + 64, 55 * 64 + 10),
        ("width=768, hidden=3072, bias=False", 2048, 3 * 768 * 2048, 2 * 768 * 3072, 52 * 768),
    ],
)
def test_feed_forward_blocks_reach_parity(arguments, hidden, gated, plain, rest):
    match = matched(model_config(f"resmlp(depth=1, {arguments})", "swiglu"))
    assert match.model_config.model.width == hidden
    assert match.mismatch == pytest.approx(gated / plain - 1)
    assert match.params_mismatch == pytest.approx((gated + rest) / (plain + rest) - 1)


def test_flops_are_matched_in_the_blocks_too():
    match = matched(model_config("transformer(width=16, depth=1, hidden=50, context=8)", "swiglu", (8,)), match="flops")
    assert (match.model_config.model.width, match.mismatch) == (33, pytest.approx(99 / 100 - 1))
    rest = 4 * 16 + 2 * 8 + 10
    assert match.flops_mismatch == pytest.approx((99 + rest) / (100 + rest) - 1)


AWKWARD = [
    ("cnn(width=8, depth=2)", (28, 28, 1)),
    ("mlp(width=32, depth=6, skip=True)", (10,)),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("mlp(width=37, depth=3, norm=layer)", (784,)),
            ("mlp(width=(200, 50))", (40,)),
            ("resmlp(width=50, depth=3, hidden=77)", (13,)),
            (MNIST1D_CNN, (40,)),
            ("cnn(width=17, depth=2, growth=1)", (8, 8, 1)),
            ("cnn(width=13, depth=3, norm=batch, pool=mean)", (32, 32, 3)),
            ("resnet(width=8, depth=2)", (8, 8, 1)),
            ("resnet(width=13, depth=4)", (40,)),
            ("vit(width=36, depth=2, heads=3, hidden=50)", (28, 28, 1)),
            ("transformer(width=30, depth=2, heads=3, hidden=61, context=17)", (17,)),
        ]
    ),
]


@pytest.mark.parametrize("quantity", ["params", "flops"])
@pytest.mark.parametrize(("model", "in_shape"), AWKWARD)
@pytest.mark.slow
def test_a_gated_arm_is_within_three_per_cent(model, in_shape, quantity):
    match = matched(model_config(model, "swiglu", in_shape), match=quantity)
    plain = count(Network(model_config(model, "relu", in_shape)), 4)
    assert getattr(match.counts, quantity) / getattr(plain, quantity) == pytest.approx(1, abs=0.03)


def test_a_pointwise_arm_keeps_its_width_and_its_knobs_show():
    match = matched(model_config("mlp", "prelu(per_channel=True)"))
    assert (match.model_config.model.width, match.counts.params) == (100, 15_410)
    assert (match.mismatch, match.flops_mismatch) == (pytest.approx(200 / 15_210), 0)
    assert matched(model_config("mlp", "smooth_leaky")).mismatch == 0, "a fixed knob is no parameter"


def test_steps_can_pay_for_a_gate_instead():
    match = matched(model_config("mlp", "swiglu"), match="flops", adjust="steps")
    plain, gated = 2 * 4000 + 3 * 11_000, 2 * 8000 + 3 * 21_000
    assert (match.model_config.model.width, match.steps) == (100, round(1000 * plain / gated))


def test_no_matching_leaves_the_width_and_shows_the_excess():
    match = matched(model_config("mlp", "swiglu"), match="none")
    assert (match.model_config.model.width, match.mismatch) == (100, pytest.approx(14_200 / 15_210))


def test_a_refusal_names_a_width_that_matches():
    # 51 w + 10 against 92 w + 10. At 3 the nearest is 2, at 4 it is 2 again, and at 7 it is 4.
    with pytest.raises(InputError, match=r"differ by \+19\.0%.*Write width=7,"):
        matched(model_config("mlp(width=3, depth=1)", "swiglu"))


@pytest.mark.parametrize("cost", [lambda w: 3 * w + 7, lambda w: w * w + 40 * w, lambda w: w // 16 * 16 + 1])
def test_the_search_finds_what_trying_every_width_finds(cost):
    for target in range(0, cost(300) + 50, 37):
        found = nearest(cost, target, 1, 300, guess=200)
        assert abs(cost(found) - target) == min(abs(cost(width) - target) for width in range(1, 301))


def test_the_search_needs_few_tries():
    tried = []
    assert nearest(lambda w: tried.append(w) or 2 * w * w, 4096**2, 1, 4096, guess=2048) == 2896
    assert len(tried) < 12 * 2 / 3, "bisection takes twelve"
