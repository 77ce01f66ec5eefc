"""Arms with functions at several sites: where each goes, what it computes, and what stays as in the baseline."""

import math
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special

import actbench
from actbench.errors import InputError
from actbench.models import Network
from actbench.models.budget import count
from actbench.plugins import load_plugins
from actbench.resolve import resolve, resolve_arm
from tests.models.building import SMALL, built, matched, model_config, normal, outputs, small_model_config

LLAMA = "llama(width=8, depth=2, heads=2, kv_heads=1, hidden=12, context=6)"
EVERY = "sites(hidden=layers(swish(learn=True), swiglu), norm=derf, gate=bounded(learn=True), router=sigmoid)"


@pytest.fixture
def own():
    load_plugins([Path(__file__).with_name("site_plugin.py")])
    yield
    load_plugins([])


def placed(model, arm, in_shape=(6,)):
    """The name of the function at each site, by the site's path."""
    sites = Network(model_config(model, arm, in_shape)).structure.placed
    return {"/".join(path).removesuffix("/site"): site.activation.definition.name for path, site in sites.items()}


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("sites(hidden=swiglu)", "swiglu"),
        ("sites(gated(silu), norm=None, name='mine')", "layers(swiglu, 'swiglu')"),
        ("layers(relu, relu, gelu, gelu)", "sites(hidden=layers(relu, gelu))"),
        ("sites(gate=sigmoid, norm=dyt, hidden=relu)", "sites(relu, norm=layers(dyt, dyt(alpha=0.5)), gate=sigmoid)"),
    ],
)
def test_spellings_of_one_arm_have_one_identity(text, same):
    assert resolve_arm(text).identity == resolve_arm(same).identity


def test_arms_that_differ_have_different_identities():
    texts = ["relu", "layers(relu, gelu)", "layers(gelu, relu)", "layers(relu, relu, gelu)", "layers(relu, gelu, gelu)"]
    texts += [f"sites(relu, {site})" for site in ("norm=tanh", "gate=tanh", "norm=dyt", "norm=dyt(learn=False)")]
    assert len({repr(resolve_arm(text).identity) for text in texts}) == len(texts)


def test_knobs_are_named_after_their_sites():
    arm = resolve_arm("sites(hidden=swish, norm=layers(dyt, derf))")
    assert arm.knobs == {"beta": 1, "norm.0.alpha": 0.5, "norm.1.alpha": 0.5, "norm.1.shift": 0}
    changed = "sites(hidden=swish(beta=2), norm=layers(dyt, derf(alpha=3)))"
    assert arm.with_knobs({"beta": 2, "norm.1.alpha": 3}).identity == resolve_arm(changed).identity


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sites(norm=dyt)", "give one function for the hidden site"),
        ("sites(relu, hidden=gelu)", "give one function for the hidden site"),
        ("sites(relu, nrom=dyt)", "Did you mean 'norm'"),
        ("sites(relu, norm=3)", "3 is no activation"),
        ("layers()", "one activation for each equal share"),
        ("layers(relu, gelu, norm=dyt)", "one activation for each equal share"),
        ("layers(sites(relu), gelu)", "nest as in"),
        ("gated(layers(relu, gelu))", "nest as in"),
    ],
)
def test_a_wrong_spelling_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        resolve_arm(text)


def test_where_one_function_is_wanted_an_arm_of_several_names_them():
    assert actbench.get_activation("layers(relu, relu)")(-2.0) == 0
    assert resolve("sites(hidden=gelu, name='mine')").name == "mine"
    with pytest.raises(InputError, match=r"Give one: relu2, swiglu, dyt\(alpha=1\)\.$"):
        actbench.check("sites(hidden=layers(relu2, swiglu), norm=dyt(alpha=1))")


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("model", "arm", "message"),
    [
        ("mlp(depth=3)", "sites(relu, norm=dyt)", r"no norm site.*sites are: hidden \(depth 3\)\.$"),
        ("resmlp(depth=2)", "sites(relu, gate=sigmoid)", r"no gate site.*hidden \(depth 2\), norm \(depth 2\)\.$"),
        (LLAMA, "sites(relu, router=sigmoid)", r"no router site.*hidden .*, norm .*, gate \(depth 2\)\.$"),
        (LLAMA, "sites(relu, norm=swiglu)", "swiglu is a gated unit.* the norm site has one.*sites are: hidden"),
        (LLAMA, "sites(relu, gate=layers(tanh, gated(mish)))", r"gated\(mish\) is a gated unit.*sites are: hidden"),
        (LLAMA, "layers(relu, relu, relu)", "3 functions for the hidden site, whose depth is 2.*sites are: hidden"),
        ("own(form=scan)", "layers(relu, gelu)", "cannot tell the depth"),
        ("own_linen(form=scan)", "layers(relu, gelu)", "cannot tell the depth"),
        ("careless", "sites(relu, gate=sigmoid)", "never passes through its gate site"),
    ],
)
def test_an_arm_that_does_not_fit_is_refused_with_the_models_sites(model, arm, message):
    with pytest.raises(InputError, match=message):
        matched(model_config(model, arm, (6,)))


def test_each_share_of_the_depth_gets_its_function():
    assert [*placed("mlp(depth=5)", "layers(relu, gelu)").values()] == ["relu"] * 3 + ["gelu"] * 2
    found = placed(LLAMA, "sites(hidden=layers(relu2, swiglu), norm=layers(dyt, derf), gate=sigmoid)")
    block = {"attention/gate": ("sigmoid",) * 2, "feed_forward/up": ("relu2", "swiglu")}
    block |= dict.fromkeys(("attention_norm", "norm"), ("dyt", "derf"))
    assert found == {f"blocks/{i}/{path}": both[i] for path, both in block.items() for i in (0, 1)} | {"norm": "derf"}


@pytest.mark.parametrize("family", [family for family in SMALL if family != "linear"])
def test_every_family_gives_up_all_its_norms(family):
    before, after = (
        Network(small_model_config(family, "norm=batch", arm)) for arm in ("relu", "sites(relu, norm=dyt)")
    )
    norms = {leaf.path.removesuffix("/mean") for leaf in before.leaves if leaf.names[-1] == "mean"}
    assert {path.removesuffix("/alpha") for path in after.knob_paths} == norms != set()
    assert not any(leaf.is_statistic for leaf in after.leaves)


def test_a_llama_with_every_site_agrees_with_numpy():
    """Every array is drawn again, so that no gain is 1 and no bias is 0."""
    network, _, named = built(model_config(LLAMA, "sites(layers(relu2, swiglu), norm=derf, gate=sigmoid)", (6,)))
    assert named["tokens/scale"] == pytest.approx(math.sqrt(8))
    assert [named[f"norm/{name}"].max() for name in ("site/knobs/alpha", "site/knobs/shift", "scale")] == [0.5, 0, 1]
    w = {path: np.asarray(0.5 * normal(*a.shape, seed=seed)) for seed, (path, a) in enumerate(named.items())}
    tokens = np.array([3, 1, 4, 1, 5, 9])

    def derf(x, at):
        alpha, shift = (w[f"{at}/site/knobs/{name}"] for name in ("alpha", "shift"))
        return w[f"{at}/scale"] * scipy.special.erf(alpha * x + shift) + w[f"{at}/bias"]

    def turned(x):
        z = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(np.arange(6), [1, 0.01]))
        return np.c_[z.real, z.imag]

    x = w["tokens/table"][tokens].astype(float) * w["tokens/scale"]
    for layer in (0, 1):
        at = f"blocks/{layer}"
        h = derf(x, f"{at}/attention_norm")
        q, k, v, g = (h @ w[f"{at}/attention/{name}/kernel"] for name in ("query", "key", "value", "gate/projection"))
        scores = [np.where(np.tri(6), turned(head) @ turned(k).T / 2, -np.inf) for head in np.hsplit(q, 2)]
        heads = np.hstack([scipy.special.softmax(each, axis=1) @ v for each in scores])
        x = x + (heads * scipy.special.expit(g)) @ w[f"{at}/attention/out/kernel"]
        h = derf(x, f"{at}/norm")
        z = h @ w[f"{at}/feed_forward/up/gate/kernel"]
        z = z * scipy.special.expit(z) * (h @ w[f"{at}/feed_forward/up/value/kernel"]) if layer else z.clip(0) ** 2
        x = x + z @ w[f"{at}/feed_forward/down/kernel"]
    expected = derf(x, "norm") @ (w["head/kernel"] if "head/kernel" in w else w["tokens/table"].T)
    np.testing.assert_allclose(outputs(network, network.from_named(w), tokens[None])[0][0], expected, atol=1e-5)


@pytest.mark.usefixtures("own")
@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer(width=8, depth=2, heads=2, context=6)", "own", "own_linen"])
def test_what_an_arm_adds_shifts_no_other_draw(model):
    plain, added = (built(model_config(model, arm, (6,)))[2] for arm in ("gelu", "sites(gelu, norm=dyt, gate=sigmoid)"))
    for path, array in plain.items():
        np.testing.assert_array_equal(added[path], array, path)
    first, second = (array for path, array in added.items() if path not in plain and array.ndim == 2)
    assert not any(np.array_equal(first, array) for array in (second, *plain.values()))


@pytest.mark.slow
def test_each_layers_weights_are_scaled_for_their_own_activation():
    """Under `he`, SELU's recipe gives the weights on both sides of it a variance of 1 / fan-in, not 2."""
    arms = ("relu", "tanh", "layers(relu, tanh)")
    relu, tanh, mixed = (built(model_config("mlp(width=8, depth=2)", arm))[2] for arm in arms)
    assert not np.allclose(relu["head/kernel"], tanh["head/kernel"])
    for path, source in (("hidden/0/gate", relu), ("hidden/1/gate", relu), ("head", tanh)):
        np.testing.assert_array_equal(mixed[f"{path}/kernel"], source[f"{path}/kernel"])
    model = "mlp(width=8, depth=3, dropout=0.1)"
    he, mixed = (built(model_config(model, arm, init="he")) for arm in ("relu", "layers(relu, selu, relu)"))
    ratios = [(mixed[2][path] / array).mean() ** 2 for path, array in he[2].items() if path.endswith("kernel")]
    by_path = dict(zip([path for path in he[2] if path.endswith("kernel")], ratios, strict=True))
    assert [by_path[f"hidden/{i}/gate/kernel"] for i in range(3)] == pytest.approx([1, 0.5, 0.5])
    kinds = [type(layer).__name__ for layer in mixed[0].module(mixed[1]).dropouts]
    assert kinds == ["Dropout", "AlphaDropout", "Dropout"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arm", "match", "hidden"),
    [
        ("sites(gelu, norm=dyt)", "params", 236),
        ("sites(gelu, gate=sigmoid)", "params", 204),
        ("sites(swiglu, gate=sigmoid)", "flops", 136),
        ("layers(gelu, swiglu)", "params", 189),
    ],
)
def test_the_budget_pays_for_what_an_arm_adds(arm, match, hidden):
    """In rows of 64 weights, a plain block has 2 * 236, a gate 64, and a block of half gated layers 2.5 * hidden."""
    config = model_config("llama(width=64, depth=2, heads=4, hidden=236, context=6)", arm, (6,))
    found = matched(config, match=match, tolerance=0.01, multiple_of=None)
    assert found.model_config.model.width == hidden
    assert abs(found.params_mismatch) < 0.004


@pytest.mark.usefixtures("own")
@pytest.mark.slow
@pytest.mark.parametrize("model", ["own", "own_linen"])
def test_a_users_model_takes_every_site_and_each_knob_keeps_its_own_range(model):
    network, weights, _ = built(model_config(model, EVERY, (6,)))
    assert count(network, 2).live_sites == {"hidden", "norm", "gate", "router"}
    knobs = {
        path.removeprefix("layers/1/").removeprefix("block"): v for path, v in network.learned_knobs(weights).items()
    }
    both = {"norm/alpha": 0.5, "norm/shift": 0, "gate/alpha": 0.25}
    assert knobs == pytest.approx({f"{i}/{path}": v for i in (0, 1) for path, v in both.items()} | {"0/up/beta": 1})


def test_muon_takes_a_gates_matrix_and_decay_spares_what_replaces_a_norm():
    plain, network = (Network(model_config(LLAMA, arm, (6,))) for arm in ("relu", "sites(relu, norm=dyt, gate=tanh)"))
    added = {leaf.path for leaf in network.leaves if leaf.decays} - {leaf.path for leaf in plain.leaves if leaf.decays}
    assert {path: network.roles[path].kind for path in added} == {
        f"blocks/{i}/attention/gate/projection/kernel": "hidden" for i in (0, 1)
    }


def penalty_and_gradient(network, weights, x):
    def total(params):
        return network.forward(weights._replace(params=params), x, train=True).penalties["l1"]

    return jax.jit(jax.value_and_grad(total))(weights.params)


@pytest.mark.usefixtures("own")
@pytest.mark.slow
@pytest.mark.parametrize(("plain", "forms"), [("loop", ("scan", "jit", "cond")), ("sides", ("vmap",))])
def test_penalties_add_up_inside_transformations_as_in_a_loop(plain, forms):
    network, weights, _ = built(model_config(f"own(l1=2, hidden=4, form={plain})", "tanh", (6,)))
    x = normal(5, 6)
    expected = penalty_and_gradient(network, weights, x)
    for form in forms:
        found = penalty_and_gradient(
            Network(model_config(f"own(l1=2, hidden=4, form={form})", "tanh", (6,))), weights, x
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize("model", ["own(", pytest.param("own_linen(form=scan, ", marks=pytest.mark.slow)])
def test_a_penalty_counts_once_for_each_block_and_only_in_training(model):
    """The activation is 3 everywhere, so each of two blocks gives 0.5 * 3."""
    network, weights, _ = built(model_config(f"{model}l1=0.5)", 'formula("3 + 0 * z")', (6,), init="he"))
    x = normal(5, 6)
    assert jax.jit(lambda: network.forward(weights, x, train=True).penalties)() == {"l1": pytest.approx(3)}
    evaluated = jax.jit(jax.vmap(jax.grad(lambda x: network.forward(weights, x[None]).outputs.sum())))(x)
    assert evaluated.shape == x.shape
    assert jax.eval_shape(lambda: network.forward(weights, x).penalties) == {}


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("careless(fault=shape)", r"penalty rows must be one real number, and has shape \(2,\)"),
        ("careless(fault=early)", "penalty size is given while the model is built"),
        ("own(l1=1, form='while')", "penalty l1 is given inside a while"),
    ],
)
def test_a_penalty_that_could_not_train_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        count(Network(model_config(model, "tanh", (6,))), 4)
