import jax
import numpy as np
import pytest

from actbench.models import Weights
from actbench.training.probes import Prober
from actbench.training.program import Program
from tests.models.conftest import plugin  # noqa: F401
from tests.small import ONE_ARM, results_of

pytestmark = pytest.mark.usefixtures("quick_compilation")


class Subject:
    """A study's first arm, with weights that the test draws and may edit."""

    def __init__(self, small, *overrides, stack=None):
        arm = small.plan("tune.learning_rates=", *overrides).arms[0]
        workload, _ = arm.job(arm.record.swap, 0)
        self.program, self.data = Program(workload, stack), workload.data.sample
        self.network, self.rng = self.program.network, np.random.default_rng(0)

    def draw(self):
        params = self.network.map_params(lambda leaf: self.rng.normal(0, 0.4, leaf.shape).astype(np.float32))
        state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.network.abstract_weights().state)
        return self.network.named(Weights(params, state))

    def probe(self, *lanes):
        return Prober(self.program)(jax.tree.map(lambda *a: np.stack(a), *map(self.network.from_named, lanes)))


@pytest.mark.parametrize("work_bytes", [2**27, 1])
def test_every_figure_agrees_with_numpy_in_one_batch_or_several(small, monkeypatch, work_bytes):
    monkeypatch.setattr("actbench.training.probes._MOST_WORK_BYTES", work_bytes)
    monkeypatch.setattr("actbench.training.probes._USUAL_WORK_BYTES", work_bytes)
    subject = Subject(small, "activations=relu", "models=mlp(width=24, depth=2, dropout=0.5)")
    w = subject.draw()
    z0 = subject.data.x.astype(float) @ w["hidden/0/gate/kernel"] + w["hidden/0/gate/bias"]
    z1 = z0.clip(0) @ w["hidden/1/gate/kernel"] + w["hidden/1/gate/bias"]
    p = np.exp(z1.clip(0) @ w["head/kernel"] + w["head/bias"])
    g1 = (p / p.sum(1, keepdims=True) - np.eye(3)[subject.data.y]) / len(p) @ w["head/kernel"].T * (z1 > 0)
    g0 = g1 @ w["hidden/1/gate/kernel"].T * (z0 > 0)
    (sites,) = subject.probe(w)
    assert [site.site for site in sites] == ["hidden/0", "hidden/1"]
    for site, z, g in zip(sites, (z0, z1), (g0, g1), strict=True):
        true = [(z <= 0).all(0).mean(), *[(z <= 0).mean()] * 2, z.mean(), z.var(), (z**2).mean(), np.linalg.norm(g)]
        true += [z.min(), z.max()]
        assert [*site.model_dump(exclude={"site"}).values()] == pytest.approx(true, rel=1e-4)


def test_killed_units_are_found_in_their_own_lane_and_a_broken_lane_has_no_figures(small):
    subject = Subject(small, "activations=relu", stack=3)
    healthy, killed, broken = lanes = [subject.draw() for _ in range(3)]
    healthy["hidden/0/gate/bias"][:] = killed["hidden/0/gate/bias"][:] = 0
    killed["hidden/0/gate/bias"][:6] = -100
    broken["head/bias"][0] = np.nan
    healthy, killed, broken = subject.probe(*lanes)
    assert (healthy[0].dead, killed[0].dead, broken) == (0, 6 / 24, ())


def test_saturated_units_are_neither_dead_nor_sparse_and_a_tiny_gradient_is_not_zero(small):
    subject = Subject(small, "activations=tanh")
    w = subject.draw()
    w["hidden/0/gate/kernel"] *= 0.01
    w["hidden/0/gate/bias"][:] = [10] * 8 + [0] * 16
    w["hidden/1/gate/kernel"] *= 1e-25
    ((site, _),) = subject.probe(w)
    assert (site.saturated, site.dead, site.sparse) == (pytest.approx(8 / 24), 0, 0)
    assert 1e-27 < site.grad_norm < 1e-24


def test_step_passes_no_gradient(small):
    subject = Subject(small, "activations=step")
    (sites,) = subject.probe(w := subject.draw())
    assert [(site.dead, site.grad_norm) for site in sites] == [(1, 0), (1, 0)]
    weights = subject.network.from_named(w)
    total = jax.grad(lambda params: subject.network.apply(weights._replace(params=params), subject.data.x)[0].sum())
    gradients = subject.network.named(weights._replace(params=jax.jit(total)(weights.params)))
    assert {name for name, gradient in gradients.items() if gradient.any()} == {"head/kernel", "head/bias"}


def test_a_deep_identity_network_is_one_affine_map(small):
    subject = Subject(small, "activations=identity", "models=mlp(width=8, depth=10)")
    w, matrix, offset = subject.draw(), np.eye(6), np.zeros(6)
    for layer in [*(f"hidden/{i}/gate" for i in range(10)), "head"]:
        matrix, offset = matrix @ w[f"{layer}/kernel"], offset @ w[f"{layer}/kernel"] + w[f"{layer}/bias"]
    outputs, _ = jax.jit(subject.network.apply)(subject.network.from_named(w), subject.data.x)
    assert np.allclose(outputs, subject.data.x @ matrix + offset, atol=1e-4)


def test_softmax_units_are_alive_and_batch_norm_uses_the_batch(small):
    subject = Subject(small, "activations=softmax", "models=mlp(width=8, depth=1, norm=batch)")
    w = subject.draw()
    for name, array in w.items():
        if name.endswith(("scale", "bias")):
            array[:] = 2 * name.endswith("scale")
    ((site,),) = subject.probe(w)
    assert (site.dead, site.variance) == (0, pytest.approx(4, rel=1e-3))


@pytest.mark.parametrize(("model", "sites"), [("flagged", 1), ("linen_sequential", 2), ("scanned", 0)])
def test_users_models(small, plugin, caplog, model, sites):  # noqa: F811
    subject = Subject(small, "activations=tanh", f"plugins={plugin}", f"models={model}")
    assert len({site.site for site in subject.probe(subject.draw())[0]}) == sites
    assert not caplog.text


def test_probes_change_no_result_even_when_they_fail(small, monkeypatch, caplog):
    def without_probes(study):
        return {run: record | {"probes": None} for run, record in results_of(study).items()}

    plain, probed = small.run(*ONE_ARM).study, small.run(*ONE_ARM, "probes.enabled=true", out="probed").study
    assert results_of(plain) == without_probes(probed)
    assert all(len(run.probes.final) == 2 and run.probes.initial != run.probes.final for run in probed.runs.values())
    monkeypatch.setattr(Prober, "measure", lambda *_: 1 / 0)
    assert results_of(plain) == without_probes(small.run(*ONE_ARM, "probes.enabled=true", out="failed").study)
    assert "kept without probes" in caplog.text
