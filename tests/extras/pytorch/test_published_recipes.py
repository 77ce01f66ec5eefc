"""The shipped configs of two published tables take the steps that PyTorch takes, from the same weights and batches."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.training.optimizers import schedule
from actbench.training.program import Program

CONFIGS = Path(__file__).parents[3] / "configs"
pytestmark = pytest.mark.usefixtures("quick_compilation")
STEPS = 3
"""Momentum shows only from the second step on."""


def trained(name, activation, shape, tmp_path):
    """Return the pixels and labels of each batch, and the weights before and after the steps."""
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=rng.integers(256, size=(400, *shape), dtype="u1"), y=np.arange(400) % 10)
    overrides = [f"data.source={tmp_path / 'data.npz'}", f"activations={activation}", f"baselines={activation}"]
    overrides += ["data.task=classification", "train.augment=", "tune.learning_rates="]
    (arm,) = make_plan(load_config(CONFIGS / f"reproduce_{name}.py", overrides)).arms
    workload, job = arm.job(arm.record.swap, 0)
    program, train = Program(workload), workload.data.train
    rows = rng.integers(len(train), size=(1, STEPS, workload.train.batch_size))

    def named(state):
        return {path: np.array(array[0]) for path, array in program.network.named(state.weights).items()}

    before = named(state := program.init([job]))
    after = named(program.chunk(state, program.padded(rows), 0, STEPS)[0])
    batches = [(torch.tensor(train.x[each]).double() / 255, torch.tensor(train.y[each]).long()) for each in rows[0]]
    return batches, before, after


def assert_same_steps(model, batches, before, after, **sgd):
    weights = {path: torch.tensor(array).double().requires_grad_() for path, array in before.items()}
    optimizer = torch.optim.SGD(weights.values(), momentum=0.9, **sgd)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(weights, x), y).backward()
        optimizer.step()
    for path, weight in weights.items():
        ours, theirs = after[path] - before[path], weight.detach().numpy() - before[path]
        rounding = 2e-7 * np.linalg.norm(before[path])
        assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs) + rounding, path


def dense(weights, layer, x):
    return x @ weights[f"{layer}/kernel"] + weights[f"{layer}/bias"]


def test_the_mlp_of_fashion_mnist(tmp_path):
    def model(weights, x):
        x = (x.flatten(1) - 0.5) / 0.5
        for layer in range(4):
            x = F.elu(dense(weights, f"hidden/{layer}/gate", x))
        return dense(weights, "head", x)

    batches, before, after = trained("fashion_mnist", "elu", (28, 28, 1), tmp_path)
    for layer, (n_in, n_out) in enumerate([(784, 512), (512, 256), (256, 256), (256, 128)]):
        theirs = torch.nn.Linear(n_in, n_out)
        for ours, own in (("kernel", theirs.weight.T), ("bias", theirs.bias)):
            drawn = before[f"hidden/{layer}/gate/{ours}"]
            assert drawn.shape == own.shape
            assert np.abs(drawn).max() == pytest.approx(own.abs().max().item(), rel=0.15)
    assert_same_steps(model, batches, before, after, lr=0.01)


def test_the_lenet_of_rational_activations(tmp_path):
    def function(weights, z):
        top = sum(weights[f"knobs/shared/a{k}"] * z**k for k in range(6))
        return top / (1 + sum((weights[f"knobs/shared/b{k}"] * z**k).abs() for k in range(1, 5)))

    def model(weights, x):
        x = ((x - torch.tensor([0.4914, 0.4822, 0.4465])) / torch.tensor([0.2023, 0.1994, 0.2010])).movedim(-1, 1)
        for layer in (0, 1):
            kernel, bias = (weights[f"hidden/{layer}/gate/{name}"] for name in ("kernel", "bias"))
            x = F.max_pool2d(function(weights, F.conv2d(x, kernel.permute(3, 2, 0, 1), bias)), 2)
        x = x.movedim(1, -1).flatten(1)
        for layer in (2, 3):
            x = function(weights, dense(weights, f"hidden/{layer}/gate", x))
        return dense(weights, "head", x)

    batches, before, after = trained("rational", "rational(shared=True)", (32, 32, 3), tmp_path)
    assert sum(array.size for array in before.values()) == 62_006 + 10
    for layer, shape, gain in ((1, (16, 6, 5, 5), torch.nn.init.calculate_gain("leaky_relu")), (2, (120, 400), 1)):
        theirs = torch.nn.init.xavier_normal_(torch.empty(shape), gain, torch.Generator().manual_seed(0))
        assert before[f"hidden/{layer}/gate/kernel"].std() == pytest.approx(theirs.std().item(), rel=0.06)
        np.testing.assert_allclose(before[f"hidden/{layer}/gate/bias"], 0.01)
    assert_same_steps(model, batches, before, after, lr=0.01, weight_decay=5e-4)


def test_the_rate_of_that_lenet_falls_as_under_multisteplr():
    train = load_config(CONFIGS / "reproduce_rational.py").settings.train.in_steps(5 * 128)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs, expected = torch.optim.lr_scheduler.MultiStepLR(optimizer, [40, 50]), []
    for _ in range(60):
        expected += theirs.get_last_lr() * 5
        optimizer.step()
        theirs.step()
    np.testing.assert_allclose(schedule(train)(np.arange(300)), expected, rtol=1e-6)
