"""What holds for every built-in family, and what each one adds."""

import jax
import numpy as np
import pytest
from scipy import special

from actbench.errors import InputError
from actbench.models import MODELS, Network, resolve_model
from actbench.models.budget import count
from actbench.models.layers import observing
from tests.models.building import SMALL, built, model_config, normal, outputs, small_model_config


def test_every_family_is_tested_here():
    assert set(MODELS.builtin) == set(SMALL)


@pytest.mark.parametrize(
    ("family", "norm"),
    [*zip(SMALL, ["batch", "none", "rms", "layer", "batch", "batch", "layer", "batch", "rms"], strict=True)],
)
def test_bfloat16_reaches_every_product_and_site(family, norm):
    activation = {"none": "selu", "batch": "swiglu", "layer": "prelu", "rms": "tanh"}[norm]
    plan = small_model_config(family, f"norm={norm}, dropout=0.1", activation, dtype="bfloat16")
    network, dtypes = Network(plan), set()
    with observing(lambda site, z, u: dtypes.add(z.dtype.name) or site.apply(z, u)):
        y, _ = jax.eval_shape(network.apply, network.abstract_weights(), plan.inputs(3))
    assert dtypes == (set() if family == "linear" else {"bfloat16"})
    assert count(network, 3).float32_flops == 0
    assert {array.dtype.name for array in jax.tree.leaves([y, network.abstract_weights().params])} == {"float32"}


@pytest.mark.parametrize("family", SMALL)
def test_bias_false_leaves_no_bias(family):
    for bias in (True, False):
        network = Network(small_model_config(family, f"norm=layer, bias={bias}, init=he"))
        names = jax.eval_shape(network.named, network.abstract_weights())
        assert any(name.endswith("bias") for name in names) == bias
        assert any(name.endswith("scale") for name in names)


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_the_transformer_cannot_see_the_future(norm):
    network, weights, _ = built(small_model_config("transformer", f"norm={norm}, dropout=0.1", "swiglu"))
    tokens = np.random.default_rng(0).integers(10, size=(4, 6))
    for train in (False, True):
        forward = jax.jit(lambda tokens, train=train: network.apply(weights, tokens, train)[0])
        original = np.asarray(forward(tokens))
        for position in range(6):
            changed = np.asarray(forward(np.where(np.arange(6) == position, (tokens + 1) % 10, tokens)))
            np.testing.assert_array_equal(changed[:, :position], original[:, :position])
            assert (changed[:, position:] != original[:, position:]).any(axis=(0, 2)).all()


def test_the_transformer_agrees_with_numpy():
    network, weights, named = built(small_model_config("transformer", "bias=False"))
    p, tokens = {name.removeprefix("trunk/blocks/0/"): array for name, array in named.items()}, np.array([3, 1, 4, 1])

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def head(query, key, value):
        return special.softmax(np.where(np.tri(4), query @ key.T / 4**0.5, -np.inf), axis=1) @ value

    x = p["tokens/table"][tokens] + p["positions/table"][:4]
    parts = np.split(norm(x) @ p["attention/qkv/kernel"], 6, axis=1)
    x = x + np.hstack([head(*parts[0::2]), head(*parts[1::2])]) @ p["attention/out/kernel"]
    x = x + np.maximum(norm(x) @ p["feed_forward/up/gate/kernel"], 0) @ p["feed_forward/down/kernel"]
    np.testing.assert_allclose(outputs(network, weights, tokens[None])[0][0], norm(x) @ p["tokens/table"].T, atol=1e-5)


def test_the_mlps_skip_goes_around_its_second_layer():
    network, weights, p = built(small_model_config("mlp", "bias=False"))
    x = normal(3, 12)
    hidden = np.maximum(x @ p["hidden/0/gate/kernel"], 0)
    expected = (hidden + np.maximum(hidden @ p["hidden/1/gate/kernel"], 0)) @ p["head/kernel"]
    np.testing.assert_allclose(outputs(network, weights, x)[0], expected, atol=1e-5)


def test_a_vit_cuts_whole_patches_of_a_size_that_divides_the_image():
    vit, _ = model_config("vit(depth=1)", in_shape=(28, 10, 3)).abstract_model
    image = normal(1, 28, 10, 3)
    assert vit.patch == (4, 2)
    np.testing.assert_array_equal(vit.patches(image)[0, 2 * 5 + 3], image[0, 8:12, 6:8].ravel())


def test_spellings_of_one_model_have_one_identity():
    spellings = ["resmlp(32)", "resmlp(width=32, hidden=128, norm=layer)", "resmlp(32.0, 2, None)"]
    assert [resolve_model(text).identity["arguments"] for text in spellings] == [{"width": "32", "hidden": "128"}] * 3
    assert resolve_model("mlp(norm=None)").identity == resolve_model("mlp").identity


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("transformer", "digits", "takes text, and this is classification"),
        ("mlp", "text.txt", "text needs a language model"),
        ("cnn", "text.txt", "text needs a language model"),
        ("transformer(context=5000)", "text.txt", "too short for context=5000"),
        ("resnet", "diabetes", "images or signals.*only 10 numbers"),
        ("vit", "volumes.npz", r"has shape \(40, 4, 4, 4, 2\)"),
        ("vit(patch=3)", "digits", "Choose from: 1, 2, 4, 8"),
        ("vit(heads=5)", "digits", "heads=5 must divide width=64"),
        ("cnn(depth=3, padding=0)", "digits", "layer 3's kernel of 3 does not fit"),
        ("cnn(kernel=(3, 3, 3))", "digits", "kernel has 3 values and depth is 2"),
        ("convnext(patch=9)", "digits", r"patch=9 is larger than an input of \(8, 8\)"),
        ("convnext(stages=(1, 3))", "digits", "Give depth=4"),
        ("cnn(width=0)", "digits", "width should be greater than or equal to 1"),
        ("mlp(width=2.5)", "digits", "width should be a valid integer"),
        ("mlp(width=2000000)", "digits", "GiB"),
        ("mlp(norm=group)", "digits", "norm should be 'none', 'batch', 'layer' or 'rms'"),
        ("mlp(widht=3)", "digits", "Did you mean 'width'"),
        ("mlp(init=3)", "digits", "init must name a rule"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_while_planning(small, model, data, message):
    (small.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    np.savez(small.root / "volumes.npz", x=normal(40, 4, 4, 4, 2), y=np.arange(40) % 2)
    with pytest.raises(InputError, match=message):
        small.plan(f"models={model}", f"data.source={data}", "data.split=random")


def test_batch_norm_refuses_batches_of_one(small):
    with pytest.raises(InputError, match="batch_size of 2 or more"):
        small.plan("models=mlp(norm=batch)", "train.batch_size=1")
