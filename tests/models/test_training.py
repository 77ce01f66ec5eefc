"""Every family, and users' models, through the real training loop."""

import json
import pydoc_data.topics
from collections import Counter

import jax
import numpy as np
import pytest

import actbench
from actbench.training.loop import Pack
from actbench.training.program import Program
from tests.small import arrays
from tests.training.stopping import trained

slow = pytest.mark.slow
TEXT = pydoc_data.topics.topics["specialnames"]
MODELS = {
    "mlp": "mlp(width=32, norm=batch, dropout=0.1)",
    "resmlp": "resmlp(width=16, depth=1, norm=rms, dropout=0.1)",
    "cnn": "cnn(width=8, dropout=0.1)",
    "resnet": "resnet(width=12, depth=2, dropout=0.1)",
    "convnext": "convnext(width=8, depth=2, drop_path=0.1, dropout=0.05)",
    "vit": "vit(width=24, depth=1, heads=2, patch=4, dropout=0.1)",
    "transformer": "transformer(width=24, depth=1, heads=2, context=8, dropout=0.05)",
    "llama": "llama(width=24, depth=1, heads=2, kv_heads=1, context=8, qk_norm=True, dropout=0.05)",
}
TIERS = {("cnn", "swiglu"): (), ("mlp", "prelu"): slow, ("vit", "gelu"): slow}
TIERS |= dict.fromkeys([("resnet", "gelu"), ("transformer", "swiglu"), ("llama", "swiglu"), ("resmlp", "swiglu")], slow)


def pack_of(small, *overrides, stack=None, seeds=(5,)):
    (arm,) = small.plan("tune.learning_rates=", *overrides).arms
    workloads, jobs = zip(*(arm.job(arm.record.swap, seed) for seed in seeds), strict=True)
    return Pack(Program(workloads[0], stack), jobs)


def trained_with_and_without_a_stop(pack, folder):
    whole, steps = trained(pack, folder / "whole")
    assert trained(pack, folder / "cut", stop_at=steps[0])[0] is None
    continued, later_steps = trained(pack, folder / "cut")
    assert later_steps == steps[1:] != []
    for first, second in zip(whole, continued, strict=True):
        assert first.record == second.record
        jax.tree.map(np.testing.assert_array_equal, first.weights, second.weights)
    return whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "activation"),
    [
        pytest.param(family, activation, marks=TIERS.get((family, activation), pytest.mark.slow))
        for family in MODELS
        for activation in ("gelu", "prelu", "swiglu")
        if family not in ("llama", "convnext") or activation == "swiglu"
    ],
)
def test_a_family_learns_real_data_and_continues_bit_identically(small, family, activation):
    (small.root / "text.txt").write_text(TEXT, encoding="utf-8")
    source = "text.txt" if family in ("transformer", "llama") else "digits"
    settings = "train.steps=200", "train.batch_size=32", "train.eval_every=100", f"data.source={source}"
    pack = pack_of(small, f"models={MODELS[family]}", f"activations={activation}", *settings)
    (outcome,) = trained_with_and_without_a_stop(pack, small.root)
    scores = outcome.record.val.metrics
    if family in ("transformer", "llama"):
        shares = np.array([*Counter(TEXT).values()]) / len(TEXT)
        assert scores["loss"] < -(shares * np.log(shares)).sum() - 0.5, "it must beat the letters' frequencies"
    else:
        assert scores["accuracy"] > 0.85
    knobs = [value for name, value in outcome.weights.items() if name.endswith("alpha")]
    assert bool(knobs) == (activation == "prelu")
    assert all(abs(value - 0.25) > 1e-4 for value in knobs)


@slow
def test_bfloat16_learns_too(small):
    settings = "train.steps=200", "train.batch_size=32", "data.source=digits", "train.dtype=bfloat16"
    (outcome,), _ = trained(pack_of(small, f"models={MODELS['vit']}", "activations=gelu", *settings), small.root / "c")
    assert outcome.record.val.metrics["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("model", ["compact", "scanned"])
def test_an_own_model_trains_alike_in_both_packings_and_across_a_stop(small, plugin, model):
    overrides = f"plugins={plugin}", f"models={model}", "activations=swiglu", "train.steps=20", "train.optimizer=sgd"
    if model == "scanned":  # Three gated blocks without normalisation start with a very large gradient.
        overrides += ("train.clip=1",)
    (solo,) = trained_with_and_without_a_stop(pack_of(small, *overrides), small.root / "solo")
    stacked, neighbour = trained_with_and_without_a_stop(pack_of(small, *overrides, stack=2, seeds=(5, 6)), small.root)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), solo.weights, stacked.weights)
    assert neighbour.record.val != stacked.record.val
    assert solo.record.val.metrics["loss"] < solo.record.initial_val.metrics["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "sites"), [("compact", 1), ("scanned", 0)])
def test_a_model_is_probed_and_loads_with_the_scores_that_were_reported(small, plugin, model, sites):
    settings = "activations=swiglu", "tune.learning_rates=", "seeds=5", "probes.enabled=true", "data.scale=false"
    small.run(f"plugins={plugin}", f"models={model}", *settings)
    results, data = actbench.load(small.out), arrays()
    (run,) = json.loads(results.report("json"))["runs"]
    logits = results.model(run["id"])(data["x_val"])
    loss = -np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), data["y_val"]].mean()
    assert loss == pytest.approx(run["val"]["loss"], rel=1e-4)
    assert len(results.study.runs[run["id"]].probes.final) == sites
