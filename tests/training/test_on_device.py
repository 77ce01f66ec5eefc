"""The loop stays on the device: what an accelerator would compile, and what would cross to the host."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import actbench
from actbench.models.flops import operations
from actbench.training.batches import BatchOrder, SharedOrders
from actbench.training.program import Program
from tests.small import ONE_ARM, arrays
from tests.training.targets import on


def traffic(small, out, *overrides):
    command = [sys.executable, "-m", "tests.training.traffic", small.config, small.root / out, *overrides]
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.run(command, env=forced, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    return json.loads(printed.stdout), actbench.load(small.root / out).study


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["auto", "sharded"])
def test_more_evaluations_move_only_a_few_numbers_and_compile_nothing(small, packing):
    small.write_data(**{name: np.concatenate([arrays()[name]] * 40) for name in ("x_val", "y_val")})
    study = ("activations=relu", "models=mlp(width=300)", "probes.enabled=true", f"execution.packing={packing}")
    few, result = traffic(small, "few", *study, "train.eval_every=20", "profile.enabled=true")
    many, _ = traffic(small, "many", *study, "train.eval_every=1")
    model_bytes, lanes = 4 * result.manifest.arms[0].params, 4 if packing == "auto" else 1
    packs = 2 if packing == "auto" else len(result.runs)
    assert {run.environment.packing for run in result.runs.values()} == {"stacked" if lanes > 1 else "sharded"}

    further_evaluations = 38 * packs * lanes
    assert 0 < many["train down"] - few["train down"] < 100 * further_evaluations
    assert many["train up"] - few["train up"] < 100 * further_evaluations
    # The selected weights come back once, which also shows that the counter sees them.
    assert model_bytes < few["train down"] < 1.2 * model_bytes * packs * lanes
    # Initialising, a chunk, scoring, selecting, probing and rounding; the profile adds a pass, and testing nothing.
    assert few["train programs"] == many["train programs"] == 6
    assert (few["profile programs"], few.get("test programs", 0)) == (1, 0)


def accelerator_program(small, stack, *overrides):
    (arm,) = small.plan(*ONE_ARM, "activations=tanh", *overrides).arms
    workload, job = arm.job(arm.record.swap, 0)
    return Program(on(workload, platform="gpu"), stack), job


@pytest.mark.parametrize("stack", [None, 3])
def test_a_chunk_has_a_known_length_and_neither_selects_nor_copies_the_state(small, stack):
    program, job = accelerator_program(small, stack, "models=mlp(width=200)")
    arguments = program.chunk_arguments(job)
    equations = [
        operation.equation for operation in operations(program.full_chunk.jitted.trace(*arguments).jaxpr.jaxpr)
    ]
    assert [equation.params["length"] for equation in equations if equation.primitive.name == "scan"] == [10]
    assert not any(equation.primitive.name in ("while", "cond") for equation in equations)
    assert (
        max(equation.outvars[0].aval.size for equation in equations if equation.primitive.name == "select_n")
        < 200 * 200
    )
    state_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arguments[0]))
    sizes = program.compiled_chunk(job).memory_analysis()
    assert sizes.alias_size_in_bytes >= state_bytes > sizes.temp_size_in_bytes


@pytest.mark.parametrize(
    ("steps", "every", "length", "static"),
    [(3000, 150, 150, True), (5000, 2500, 625, True), (50, 20, 10, True), (1234, 62, 62, False)],
)
def test_chunks_have_one_length_unless_that_would_make_them_tiny(small, steps, every, length, static):
    program, _ = accelerator_program(small, None, f"train.steps={steps}", f"train.eval_every={every}")
    assert (program.chunk_steps, program.static_length) == (length, static)


def test_a_short_chunk_takes_only_its_own_steps(small):
    program, job = accelerator_program(small, None, "models=mlp(width=24, dropout=0.2)")
    indices = BatchOrder(96, 16, 0, True).indices(0, 10)[None]
    whole, _ = program.chunk(program.init([job]), program.padded(indices), 0, 10)
    state, statistics = program.chunk(program.init([job]), program.padded(indices[:, :7]), 0, 7)
    state, _ = program.chunk(state, program.padded(indices[:, 7:]), 7, 3)
    assert statistics.good_steps == 7
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), whole, state)


@pytest.mark.parametrize("threads", [1, 3])
def test_runs_of_one_seed_share_the_released_order(monkeypatch, threads):
    def released(seed, epoch):
        return np.random.default_rng([seed, epoch]).permutation(50)

    expected = {seed: np.concatenate([released(seed, epoch) for epoch in range(4)])[:160] for seed in (1, 2, 3, 4)}
    generators, default_rng = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: generators.append(seed) or default_rng(seed))
    orders, seeds = SharedOrders(2 * [1, 2, 3, 4], threads), [1, 2, 1, 3, 4]
    for _ in range(2):
        batches = orders.of(50, 16, seeds, True)
        found = np.concatenate([batches(0, 7), batches(7, 3)], axis=1)
        np.testing.assert_array_equal(found.reshape(5, -1), [expected[seed] for seed in seeds])
        del batches
    assert len(generators) == 4 * 4
