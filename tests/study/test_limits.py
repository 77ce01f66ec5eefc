"""Sizes that cannot fit are refused by planning, on a stand-in machine with 16 GiB."""

import dataclasses

import pytest

from actbench.errors import InputError
from actbench.study import suitability
from actbench.target import Target
from tests.small import ONE_ARM

CONVOLUTIONAL = ("data.source=digits", "models=cnn")


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(suitability, "_host_bytes", lambda: 16 * 2**30)
    target = dataclasses.replace(Target.local(), memory_bytes=16 * 2**30)
    monkeypatch.setattr(Target, "local", lambda: target)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        # A hidden layer's 24 inputs and 24 outputs in float32, and an index of two bytes: 194e9 bytes.
        (["train.batch_size=1e9"], r"train.batch_size=1,000,000,000 needs at least 180\.7 GiB"),
        (["train.batch_size=2147483647", "models=linear"], "train.batch_size"),
        (["train.batch_size=1e8", *CONVOLUTIONAL], "train.batch_size"),
        (["ablations={'big': {'train.batch_size': 1e9}}"], r"ablations\['big'\].*train.batch_size"),
        # Two runs with four curves of 2e9 numbers, at 32 bytes each.
        (["train.steps=2e9", "train.eval_every=1"], r"train.eval_every=1 makes 2,000,000,000 .* 476\.8 GiB"),
        (["train.steps=None", "train.epochs=3e8", "train.eval_every=2"], "train.eval_every=2 makes 900,000,000"),
        (["execution.packing=stacked", "execution.stack_size=1e9"], "execution.stack_size"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_by_its_key(small, overrides, message):
    with pytest.raises(InputError, match=message):
        small.plan(*ONE_ARM, *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.batch_size=96"],
        ["train.batch_size=2e7"],
        ["train.batch_size=1e9", "cluster.memory_gb=1000"],
        ["train.batch_size=1e9", "cluster.gpus=8"],
        ["train.steps=2e9", "train.eval_every=None"],
        ["train.steps=1e6", "train.eval_every=1"],
        ["train.eval_every=2e9"],
        ["execution.packing=solo", "execution.stack_size=1e9"],
    ],
)
def test_a_large_size_that_may_fit_is_planned(small, overrides):
    assert [arm.activation for arm in small.plan(*ONE_ARM, *overrides).manifest.arms] == ["relu"]


def test_a_batch_may_be_larger_than_the_data(small):
    study = small.run(*ONE_ARM, "seeds=5", "train.batch_size=1000", "train.steps=5").study
    assert [run.status for run in study.runs.values()] == ["done"]
