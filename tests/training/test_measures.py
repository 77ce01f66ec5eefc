"""Sparsity by threshold, and the largest activations over training, against NumPy."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from scipy import special

from actbench.training import outputs
from actbench.training.probes import LEVELS, Prober
from tests.training.stopping import trained
from tests.training.test_deployment import measure
from tests.training.test_loop import assert_identical, pack_of
from tests.training.test_probes import Subject

pytestmark = pytest.mark.usefixtures("quick_compilation")
FUNCTIONS = {"relu": lambda z: z.clip(0), "swiglu": lambda z: z * special.expit(z)}


def forward(function, w, x, y, cuts=(0, 0)):
    """The loss and the hidden activations of a network of two layers, whose outputs up to `cuts` are zeroed."""
    hidden, x = [], x.astype(float)
    for layer, cut in enumerate(cuts):
        gate, value = (f"hidden/{layer}/{name}" for name in ("gate", "value"))
        h = function(x @ w[f"{gate}/kernel"] + w[f"{gate}/bias"])
        h = h * (x @ w[f"{value}/kernel"] + w[f"{value}/bias"]) if f"{value}/bias" in w else h
        hidden.append(x := h * (np.abs(h) > cut))
    return -special.log_softmax(x @ w["head/kernel"] + w["head/bias"], axis=1)[np.arange(len(y)), y].mean(), hidden


def probed(small, stack, rates, *overrides):
    pack = pack_of(small, stack, rates, *overrides)
    return dataclasses.replace(pack, prober=Prober(pack.program))


@pytest.mark.parametrize(("activation", "work_bytes"), [("relu", 2**27), ("swiglu", 1)])
def test_thresholds_come_from_training_examples_and_each_lane_agrees_with_numpy(
    small, monkeypatch, activation, work_bytes
):
    for limit in ("_USUAL_WORK_BYTES", "_MOST_WORK_BYTES"):
        monkeypatch.setattr(f"actbench.training.probes.{limit}", work_bytes)
    subject = Subject(small, f"activations={activation}", "models=mlp(width=24, depth=2, dropout=0.5)", stack=3)
    _, scaled, silent = lanes = [subject.draw() for _ in range(3)]
    scaled["hidden/0/gate/kernel"] *= 5
    silent["hidden/1/gate/kernel"][:] = silent["hidden/1/gate/bias"][:] = 0
    data, function = subject.program.workload.data, FUNCTIONS[activation]
    rows = np.arange(len(data.val)) * len(data.train) // len(data.val)
    for found, w in zip(measure(subject, *lanes), lanes, strict=True):
        sizes = [np.sort(np.abs(h[h != 0])) for h in forward(function, w, data.train.x[rows], data.train.y[rows])[1]]
        assert tuple(point.level for point in found.thresholded) == LEVELS
        for point in found.thresholded:
            cuts = [each[math.ceil(point.level * len(each)) - 1] if len(each) else 0 for each in sizes]
            loss, hidden = forward(function, w, data.val.x, data.val.y, cuts)
            assert point.loss == pytest.approx(loss, rel=2e-5)
            assert point.sparsity == pytest.approx(np.mean([(h == 0).mean() for h in hidden]), rel=2e-5)


def test_a_sample_of_a_large_site_has_its_quantiles():
    rng = np.random.default_rng(1)
    values = (rng.normal(size=(50, 16, 64)) * rng.uniform(0.1, 3, 64) * rng.uniform(1, 2, (50, 1, 1))).astype("f4")
    sample = np.asarray(jax.jit(outputs.summarised)(values, True).sample)
    assert sample.size < values.size / 10
    shares = [(np.abs(values) <= cut).mean() for cut in outputs.thresholds(sample, LEVELS)]
    assert shares == pytest.approx(LEVELS, abs=0.025)


def test_the_largest_activations_are_those_of_each_steps_weights_until_a_run_diverges(small, tmp_path, monkeypatch):
    pack, seen = probed(small, 2, [0.03, 1e30], "train.steps=30", "train.eval_every=1"), []
    to_score, network, val = pack.program.to_score, pack.program.network, pack.program.workload.data.val
    monkeypatch.setattr(pack.program, "to_score", lambda w: seen.append(jax.tree.map(np.array, w)) or to_score(w))
    sound, diverged = (run.record for run in trained(pack, tmp_path)[0])
    assert sound.probes.peaks.step == tuple(range(0, 31, 3))
    for index, step in enumerate(sound.probes.peaks.step):
        w = {name: array[0] for name, array in network.named(seen[step]).items()}
        true = {f"hidden/{n}": h.max() for n, h in enumerate(forward(FUNCTIONS["relu"], w, val.x, val.y)[1])}
        assert {site: each[index] for site, each in sound.probes.peaks.largest.items()} == pytest.approx(true, rel=2e-5)
    assert (diverged.status, diverged.probes.peaks.step) == ("diverged", (0,))


def test_a_stopped_run_has_the_same_record_and_probes_may_be_switched_meanwhile(small, tmp_path):
    on = probed(small, None, [0.03])
    off = dataclasses.replace(on, prober=None)
    (whole,), _ = trained(on, tmp_path / "whole")

    def continued(name, before, after):
        assert trained(before, tmp_path / name, stop_at=20)[0] is None
        (run,), steps = trained(after, tmp_path / name)
        assert steps == [30, 40]
        assert run.record.model_dump(exclude={"probes"}) == whole.record.model_dump(exclude={"probes"})
        return run

    assert_identical(continued("on", on, on), whole)
    assert continued("switched off", on, off).record.probes is None
    late, peaks = continued("switched on", off, on).record.probes.peaks, whole.record.probes.peaks
    assert (late.step, late.largest) == ((30, 40), {site: each[3:] for site, each in peaks.largest.items()})


def test_a_measurement_that_fails_during_training_warns_once_and_the_run_goes_on(small, tmp_path, monkeypatch, caplog):
    pack = probed(small, None, [0.03])
    monkeypatch.setattr(pack.prober, "_of_outputs", lambda *_: 1 / 0)
    monkeypatch.setattr(pack.prober, "deployment", lambda _: [None])
    (run,), _ = trained(pack, tmp_path)
    assert (run.record.status, run.record.probes.peaks, caplog.text.count("without probes")) == ("done", None, 1)


def language(small, model, *overrides, **options):
    letters = np.random.default_rng(0).choice(list("abcdefgh"), 3000)
    (small.root / "text.txt").write_text("".join(letters))
    return Subject(small, "data.source=text.txt", "data.tokenizer=None", f"models={model}", *overrides, **options)


def test_only_hidden_sites_are_measured_whatever_else_an_arm_places(small):
    arm = "activations=['sites(hidden=relu, norm=dyt, gate=sigmoid)']"
    subject = language(small, "llama(width=16, depth=1, heads=2, context=16)", arm, "budget.match=none")
    (found,), (inputs,) = measure(subject, w := subject.draw()), subject.probe(w)
    assert [site.site for site in found.sites] == [site.site for site in inputs] == ["blocks/0/feed_forward/up"]
    zeros = found.sites[0].sparsity
    assert [each.sparsity for each in found.thresholded] == pytest.approx(
        zeros + (1 - zeros) * np.array(LEVELS), abs=0.03
    )


EXPERTS = """
import actbench
from flax import nnx

@actbench.model
def routed(act, in_shape, out_dim, rngs):
    return nnx.Sequential(act.experts(in_shape[0], 8, 4, 2, bias=True), act.head(in_shape[0], out_dim))
"""


def test_the_loads_and_dead_units_of_a_users_experts_agree_with_numpy(small):
    (file := small.root / "routed.py").write_text(EXPERTS)
    subject = Subject(small, "activations=relu", f"plugins={file}", "models=routed", stack=2)
    lanes, data = [subject.draw() for _ in range(2)], subject.program.workload.data
    lanes[1]["layers/0/up/gate/bias"][0, :5] = -100
    for found, (inputs,), w in zip(measure(subject, *lanes), subject.probe(*lanes), lanes, strict=True):

        def routed(x, w=w):
            chosen = np.argsort(-x @ w["layers/0/router/kernel"], axis=1)[:, :2]
            z = np.einsum("nd,nkdh->nkh", x, w["layers/0/up/gate/kernel"][chosen]) + w["layers/0/up/gate/bias"][chosen]
            return chosen, z.clip(0)

        (site,), (chosen, hidden) = found.sites, routed(data.val.x)
        assert site.loads == pytest.approx(np.bincount(chosen.ravel(), minlength=4) / chosen.size, rel=1e-5)
        assert (site.sparsity, site.largest) == pytest.approx(((hidden == 0).mean(), hidden.max()), rel=1e-5)
        chosen, hidden = routed(data.sample.x)
        assert inputs.dead == pytest.approx(np.mean([~hidden[chosen == e].any(axis=0) for e in range(4)]), rel=1e-5)
    assert inputs.dead >= 5 / 32
