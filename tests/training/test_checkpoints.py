"""What a checkpoint folder keeps, and what it gives back."""

import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from actbench.training.checkpoints import CannotRestore, Checkpoints, Snapshot
from actbench.training.loop import History, Pack
from actbench.training.program import Program
from tests.small import ONE_ARM
from tests.training.stopping import trained

pytestmark = pytest.mark.usefixtures("quick_compilation")


def pack_of(small, *overrides, stack=None):
    (arm,) = small.plan(*ONE_ARM, *overrides).arms
    workloads, jobs = zip(*(arm.job(arm.record.swap, seed) for seed in range(stack or 1)), strict=True)
    return Pack(Program(workloads[0], stack), jobs)


def start_of(pack):
    state = jax.device_get(pack.program.init(pack.jobs))
    selected = jax.tree.map(lambda array: array + 1, state.weights)
    return Snapshot(state, History.blank(pack.program), selected, False), pack.program.network


def save(folder, step, snapshot):
    checkpoints = Checkpoints(folder)
    checkpoints.save(step, snapshot, ["a"])
    checkpoints.wait()


def test_every_bit_comes_back_from_the_latest_of_two_checkpoints(small, tmp_path):
    saved, network = start_of(pack_of(small, "models=mlp(width=8, norm=batch, dropout=0.1)", "activations=prelu"))
    blank = Snapshot(*jax.tree.map(np.zeros_like, saved[:3]), False)
    for step, snapshot in ((9, blank), (10, blank), (100, saved)):
        save(tmp_path / "c", step, snapshot)
    assert sorted(entry.name for entry in (tmp_path / "c").iterdir()) == ["10", "100"]
    step, restored = Checkpoints(tmp_path / "c").restore(blank, network)
    assert (step, jax.tree.structure(restored)) == (100, jax.tree.structure(saved))
    for found, kept in zip(jax.tree.leaves(restored[:3]), jax.tree.leaves(saved[:3]), strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (kept.dtype, kept.shape, kept.tobytes())
        assert found.flags.writeable


def test_what_killed_saves_left_is_ignored_and_cleared(small, tmp_path):
    (snapshot, network), folder = start_of(pack_of(small)), tmp_path / "c"
    for step in (5, 7):
        for suffix in ("orbax-checkpoint-tmp", "unfinished", "unfinished.orbax-checkpoint-tmp"):
            (folder / f"{step}.{suffix}" / "d").mkdir(parents=True)
    assert Checkpoints(folder).restore(snapshot, network) is None
    save(folder, 5, snapshot)
    assert [entry.name for entry in folder.iterdir()] == ["5"]
    assert Checkpoints(folder).restore(snapshot, network)[0] == 5


def test_a_checkpoint_of_another_size_is_neither_taken_nor_lost(small, tmp_path):
    snapshot, network = start_of(pack_of(small))
    save(tmp_path / "c", 5, snapshot)
    with pytest.raises(CannotRestore, match="to start from step 0"):
        Checkpoints(tmp_path / "c").restore(*start_of(pack_of(small, "models=mlp(width=8)")))
    assert Checkpoints(tmp_path / "c").restore(snapshot, network)[0] == 5


@pytest.mark.parametrize("stack", [None, 2])
def test_orbax_alone_restores_the_parameters_by_name(small, tmp_path, stack):
    """At a constant rate, the weights at step 20 are those that a run of 20 steps ends with."""
    constant = ("train.schedule=constant", "train.select=last")
    pack = pack_of(small, *constant, stack=stack)
    trained(pack, tmp_path / "c", stop_at=20)
    ended = trained(pack_of(small, *constant, "train.steps=20", stack=stack), tmp_path / "short")[0][-1].weights
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(tmp_path / "c" / "20")
        assert checkpointer.metadata(tmp_path / "c" / "20").custom_metadata == {"runs": [job.id for job in pack.jobs]}
    kernel = tree["params"]["hidden"]["0"]["gate"]["kernel"]
    assert kernel.shape == ((2, 6, 24) if stack else (6, 24))
    np.testing.assert_allclose(kernel[-1] if stack else kernel, ended["hidden/0/gate/kernel"], atol=1e-6)
    assert jax.tree.structure(tree["opt_state"]["0"]["0"]["mu"]) == jax.tree.structure(tree["params"])


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(small, tmp_path, monkeypatch):
    (snapshot, network), may_write = start_of(pack_of(small)), threading.Event()
    write = Checkpoints._write
    monkeypatch.setattr(Checkpoints, "_write", lambda *arguments: may_write.wait(60) and write(*arguments))
    checkpoints = Checkpoints(tmp_path / "c")
    checkpoints.save(5, snapshot, ["a"])
    assert not (tmp_path / "c").exists()
    snapshot.history.selected[:] = 3
    may_write.set()
    checkpoints.wait()
    assert checkpoints.restore(snapshot, network)[1].history.selected == [0]
