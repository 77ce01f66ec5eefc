"""muP, against the tables of Yang et al. (2022) and by their coordinate check."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import actbench
from actbench.errors import InputError
from actbench.models import MODELS, ModelConfig, Network, resolve_model
from actbench.models.act import Act
from actbench.resolve import resolve_arm
from actbench.study.specs import behaviour
from actbench.training.program import Program
from scripts.support.coordinates import coordinates
from tests.models.building import built, model_config, outputs
from tests.models.test_training import pack_of, trained_with_and_without_a_stop
from tests.small import ONE_ARM
from tests.training.stopping import trained

slow = pytest.mark.slow
LLAMA = "llama(depth=1, heads=2, context=8"
BASED = "init=mup", "models=mlp(width=24, base_width=6)"
FEW_STEPS = (*ONE_ARM, "train.steps=4", "train.eval_every=4", "train.schedule=constant", "train.warmup_steps=0")


@pytest.fixture
def letters(small):
    (small.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    return "data.source=text.txt", "data.tokenizer=None", "data.split=random"


def ladder(*rungs):
    named = {f"R{n}": {f"models.{name}": value for name, value in rung.items()} for n, rung in enumerate(rungs)}
    return f"ladder={named}"


def growths(small, widths, *overrides):
    """By how much each layer's outputs, and their change in training, grow from the first width to the second."""
    arms = small.plan(*FEW_STEPS, ladder(*({"width": width} for width in widths)), *overrides).arms
    narrow, wide = (coordinates(arm, range(3)) for arm in arms)
    return {path: wide[path] / narrow[path] for path in wide}


@pytest.mark.slow
def test_over_sixteen_times_the_width_only_mup_keeps_the_size_of_activations(small):
    ours, standard = (growths(small, (32, 512), f"init={init}") for init in ("mup", "matched"))
    assert all(0.5 < ratio < 2 for path in ours for ratio in ours[path]), ours
    assert standard["hidden/1/gate"][1] > 4


@slow
@pytest.mark.parametrize(
    "settings",
    [
        (f"models={LLAMA})", "activations=swiglu"),
        ("models=transformer(depth=1, heads=2, context=8, tied=False)", "train.optimizer=muon"),
        ("models=mlp(norm=layer)", "activations=prelu(per_channel=True)", "train.optimizer=sgd", "train.clip=0.1"),
    ],
)
def test_every_layer_learns_as_much_at_any_width(small, letters, settings):
    found = growths(small, (32, 512), "init=mup", *settings, *letters * ("context" in settings[0]))
    # Scores and logits begin with a random part, which fades with the width.
    assert all((0.2 if path.endswith("attend") else 0.5) < found[path][1] < 2 for path in found), found


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("sgd", marks=slow)])
def test_training_is_that_of_the_papers_form_with_an_output_multiplier(small, optimizer):
    """In Table 8 the head's weights are m times as large, and its product is divided by m."""
    rate, decay, m = 0.05, 0.3, 4
    settings = f"train.optimizer={optimizer}", f"train.learning_rate={rate}", f"train.weight_decay={decay}"
    (arm,) = small.plan(*FEW_STEPS, *BASED, *settings).arms
    workload, job = arm.job(arm.record.swap, 0)
    program, rows = Program(workload), np.arange(64).reshape(1, 4, 16)
    start, end = (
        {name: array[0] for name, array in program.network.named(jax.device_get(state.weights)).items()}
        for state in (program.init([job]), program.chunk(program.init([job]), program.padded(rows), 0, 4)[0])
    )

    def loss(p, x, y):
        for layer in ("hidden/0/gate", "hidden/1/gate"):
            x = jax.nn.relu(x @ p[f"{layer}/kernel"] + p[f"{layer}/bias"])
        return optax.softmax_cross_entropy_with_integer_labels(x @ p["head/kernel"] / m + p["head/bias"], y).mean()

    def of_array(name):
        growing = {"hidden/1/gate/kernel": 2, "head/bias": 0}.get(name, 1)
        factor = (1 / m if growing == 2 else 1) if optimizer == "adamw" else (m if growing == 1 else 1)
        own_decay = decay / factor * name.endswith("kernel")
        if optimizer == "adamw":
            return optax.adamw(rate * factor, eps=1e-8 / (m if growing else 1), weight_decay=own_decay)
        return optax.chain(optax.add_decayed_weights(own_decay), optax.sgd(rate * factor, 0.9))

    @jax.jit
    def trained(params, batches):
        by_array = optax.partition({name: of_array(name) for name in params}, {name: name for name in params})

        def step(carry, batch):
            updates, state = by_array.update(jax.grad(loss)(carry[0], *batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, by_array.init(params)), batches)[0][0]

    data = workload.data
    batches = data.inputs(data.train.x[:64]).reshape(4, 16, -1), data.train.y[:64].reshape(4, 16)
    expected = trained(start | {"head/kernel": start["head/kernel"] * m}, batches)
    for name, array in end.items():
        np.testing.assert_allclose(array * (m if name == "head/kernel" else 1), expected[name], atol=2e-5)


def test_initial_weights_and_multipliers_are_those_of_the_table():
    plain, scaled = (
        model_config(f"{LLAMA}, width=32, tied=False{base})", "selu", (8,), init=init)
        for base, init in (("", "matched"), (", base_width=8", "mup"))
    )
    before, after = built(plain)[2], built(scaled)[2]
    for name, array in before.items():
        factor = {"tokens/table": 2, "head/kernel": 0.5}.get(name, 1)
        np.testing.assert_allclose(after[name], array * factor, rtol=1e-6, err_msg=name)
    assert scaled.mup.multipliers == {"tokens": 1 / 4, "blocks/0/attention/attend": 1 / 2}


def test_experts_gates_and_the_scale_of_dyts_embedding_are_scaled_too():
    model, arm = f"{LLAMA}, width=32, base_width=8, experts=4, active=2)", "sites(hidden=gelu, norm=dyt, gate=sigmoid)"
    config = ModelConfig(resolve_model(model), resolve_arm(arm), "mup", (8,), 10)
    growth = {path.removeprefix("blocks/0/"): each for path, each in config.mup.growth.items()}
    assert growth["feed_forward/down/kernel"] == growth["attention/gate/projection/kernel"] == (4, 4)
    assert growth["feed_forward/router/kernel"] == (4, 1)
    assert built(config)[2]["tokens/scale"] == pytest.approx(math.sqrt(8))


@slow
def test_scores_and_tied_logits_go_as_one_over_the_width():
    network, weights, p = built(model_config(f"{LLAMA}, width=32, base_width=8)", in_shape=(8,), init="mup"))
    plain, query = Network(model_config(f"{LLAMA}, width=32)", in_shape=(8,))), "blocks/0/attention/query/kernel"
    tokens = np.arange(8)[None]
    expected = outputs(plain, plain.from_named(p | {query: p[query] / 2}), tokens)[0] / 4
    np.testing.assert_allclose(outputs(network, weights, tokens)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("llama(width=64, base_width=16)", {"width": 16, "hidden": 64}),
        (
            "llama(width=64, head_width=8, heads=8, kv_heads=4, base_width=16, base_hidden=40)",
            {"width": 16, "hidden": 40, "heads": 2, "kv_heads": 1},
        ),
        ("transformer(width=64, base_width=16, base_heads=1)", {"width": 16, "hidden": 64, "heads": 1}),
        ("mlp(width=(200, 50), base_width=40)", {"width": (40, 10)}),
        ("mlp(width=8, base_width=8)", {}),
    ],
)
def test_the_base_model_keeps_the_proportions_that_are_not_named(model, expected):
    assert {name: widths.base for name, widths in resolve_model(model).base.items()} == expected


def test_a_ladder_scales_all_arms_alike_from_its_first_rung_at_any_depth(small, letters):
    rungs = ladder({"width": 8, "hidden": 24, "heads": 1}, {"width": 16, "hidden": 72, "depth": 2})
    arms = small.plan(*ONE_ARM, *letters, "init=mup", f"models={LLAMA})", "activations=relu,swiglu", rungs).arms
    configs = [arm.workload.model_config for arm in arms]
    assert [config.model.width for config in configs] == [24, 16, 72, 48]
    assert [config.mup for config in configs[:2]] == [None, None]
    for config in configs[2:]:
        assert config.mup.growth["blocks/1/feed_forward/down/kernel"] == (3, 2)
        assert config.mup.multipliers["blocks/1/attention/attend"] == 1  # There are more heads, of the same width.


def test_a_run_id_holds_the_base_width_only_under_mup(small):
    def keys(*overrides):
        return [arm.record.swap.key for arm in small.plan(*ONE_ARM, *overrides).arms]

    ablated = [
        keys("init=mup", f"models=mlp(24, base_width={n})", "ablations={'sp': {'init': 'matched'}}") for n in (6, 8)
    ]
    assert ablated[0][0] != ablated[1][0]
    assert [ablated[0][1]] == [ablated[1][1]] == keys()


def test_at_the_base_width_it_is_the_standard_rule(small):
    def program(*overrides):
        (arm,) = small.plan(*ONE_ARM, *overrides).arms
        hyperparameters = arm.trials[arm.record.swap.key].hyperparameters
        return behaviour(arm.workload, hyperparameters), hyperparameters

    assert program("init=mup", "models=mlp(width=24, base_width=24)") == program()


@slow
def test_a_rungs_model_loads_with_its_multipliers(small):
    rungs = ladder({"width": 4}, {"width": 16})
    settings = *FEW_STEPS, "seeds=5", "init=mup", rungs, "models=vit(depth=1, heads=1)", "data.source=digits"
    results, dataset = small.run(*settings), small.plan(*settings).arms[0].dataset
    run, val = next(run for run in small.report()["runs"] if run["rung"] == "R1"), dataset.splits["val"]
    model = results.model(run["id"])
    assert model.trunk.blocks[0].attention.attend.multiplier == 1 / 2
    logits = jax.jit(model.__call__)(dataset.training.inputs(val.x))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, val.y).mean()
    assert loss == pytest.approx(run["val"]["loss"], rel=1e-4)
    assert "parametrisation" in results.report("md")


@slow
def test_a_stack_with_remat_continues_after_a_stop_and_trains_as_one_run_does(small):
    overrides = *BASED, "activations=tanh", "train.clip=0.5", "train.weight_decay=0.1"
    (solo,), _ = trained(pack_of(small, *overrides), small.root / "solo")
    stack = pack_of(small, *overrides, "train.remat=true", stack=2, seeds=(5, 6))
    stacked, _ = trained_with_and_without_a_stop(stack, small.root)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), solo.weights, stacked.weights)


class Own(nnx.Module):
    """Has Flax's layers with two initialisers, declares no head, and may attend or tie in a way that muP cannot see."""

    def __init__(self, act, out_dim, rngs, width, layers, fault):
        self.fault = fault
        self.embed = nnx.Embed(out_dim, width, embedding_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.attend = Act.attend if fault == "attention" else act.attention(width)
        self.mix = nnx.Linear(width, width, kernel_init=nnx.initializers.normal(0.1), rngs=rngs)
        self.hidden = nnx.Sequential(*(act.dense(width, width) for _ in range(layers)))
        self.last = nnx.Linear(width, out_dim, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)[:, :, None]
        x = self.hidden(self.mix(self.attend(x, x, x, True)[:, :, 0]))
        return self.embed.attend(x) if self.fault == "tied" else self.last(x)


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setattr(MODELS, "own", {})

    @actbench.model
    def own_model(act, in_shape, out_dim, rngs, width=256, n=1, fault=None, context=8):
        return Own(act, out_dim, rngs, width, n, fault)

    @actbench.model
    def in_linen(act, in_shape, out_dim, rngs, width=256):
        return linen.Sequential([act.dense(in_shape[0], width), linen.Dense(width), jnp.tanh, linen.Dense(out_dim)])


@slow
@pytest.mark.usefixtures("own")
def test_a_users_layers_are_scaled_whatever_their_initialisers():
    named = built(model_config("own_model(base_width=64)", in_shape=(8,), out_dim=100, init="mup"))[2]
    expected = {"embed/embedding": 0.5, "mix/kernel": 0.1 / 2, "last/kernel": math.sqrt(1 / 64) / 4}
    assert {name: named[name].std() for name in expected} == pytest.approx(expected, rel=0.04)
    growth = model_config("in_linen(base_width=64)", init="mup").mup.growth
    assert sorted(each for path, each in growth.items() if path.endswith("kernel")) == [(1, 4), (4, 1), (4, 4)]


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fault=attention", r"act.attention\(head_width\)"),
        ("fault=tied", "a tied output layer with act.embedding"),
        ("n=2, base_n=1", "only one of the two has hidden/layers/1"),
    ],
)
def test_what_mup_cannot_scale_in_a_users_model_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        model_config(f"own_model(base_width=64, {arguments})", in_shape=(8,), init="mup").mup  # noqa: B018


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init=mup"], "Give the model base_width=N"),
        (["models=mlp(base_width=6)"], "only muP reads a base width"),
        (["init=mup", "models=mlp(base_width=0.5)"], "base_width must be a positive whole number"),
        (["init=mup", "models=mlp(base_depth=1)"], "unknown mlp argument"),
        (
            ["init=mup", "models=vit(base_width=6)", "data.source=digits"],
            "its base model, with width=6, hidden=24: heads=4 must",
        ),
        (["init=mup", ladder({"depth": 1}, {"depth": 2})], "no rung has another width"),
        (["init=mup", "ladder={'A': {}, 'B': {'models': ['resmlp']}}"], "Keep to one family"),
        ([*BASED, "train.optimizer=adam", "train.weight_decay=0.1"], "no rule for adam's weight decay"),
        ([*BASED, "tune.recipe={'init': ['he', 'lecun']}"], "would replace init='mup'"),
        (["tune.recipe={'init': ['he', 'mup']}"], "Make it an ablation"),
        ([*BASED, "activations=softmax"], "does not depend on the width"),
    ],
)
def test_mup_is_refused_where_it_would_do_nothing_or_be_wrong(small, overrides, message):
    with pytest.raises(InputError, match=message):
        small.plan(*overrides)


def test_a_users_optimiser_is_refused(small):
    code = (
        "import actbench, optax\n@actbench.optimizer\ndef lamb(learning_rate):\n    return optax.lamb(learning_rate)\n"
    )
    (small.root / "lamb.py").write_text(code)
    with pytest.raises(InputError, match="cannot know how the updates of lamb grow"):
        small.plan(*BASED, "plugins=lamb.py", "train.optimizer=lamb")


def test_choosing_rungs_keeps_the_base(small):
    rungs = "c.init, c.ladder = 'mup', {'S': {}, 'L': {'models.width': 48}}\n    return c"
    small.config.write_text(small.config.read_text().replace("return c", rungs))
    assert small.plan(*ONE_ARM, "ladder=S").arms[0].record.swap == small.plan(*ONE_ARM).arms[0].record.swap
    with pytest.raises(InputError, match="Add S to them"):
        small.plan("ladder=L")
