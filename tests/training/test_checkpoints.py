"""What a checkpoint folder keeps, and what it gives back."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from actbench.training.checkpoints import Checkpoints

TREE = {
    "flags": np.array([True, False, True]),
    "loss": np.array([[np.nan, -0.0], [np.inf, 1e-300]]).T,
    "rate": np.array(0.1, np.float32),
    "steps": [np.array([2**40]), jnp.array([1.5, 3.0, -7.0], jnp.bfloat16)],
}
BLANK = jax.tree.map(np.zeros_like, TREE)


def assert_is_the_tree(restored):
    for found, saved in zip(jax.tree.leaves(restored), jax.tree.leaves(TREE), strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (saved.dtype, saved.shape, saved.tobytes())
        assert found.flags.writeable
        assert found.flags.aligned


def test_every_bit_comes_back_from_the_latest_of_two_checkpoints(tmp_path):
    for step, tree in ((9, BLANK), (10, BLANK), (100, TREE)):
        Checkpoints(tmp_path).save(step, tree)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["10", "100"]
    step, restored = Checkpoints(tmp_path).restore(BLANK)
    assert step == 100
    assert_is_the_tree(restored)


def test_what_killed_saves_left_is_ignored_and_cleared(tmp_path):
    for step in (5, 7):
        (tmp_path / f"{step}.orbax-checkpoint-tmp" / "d").mkdir(parents=True)
    assert Checkpoints(tmp_path).restore(BLANK) is None
    Checkpoints(tmp_path).save(5, TREE)
    assert [entry.name for entry in tmp_path.iterdir()] == ["5"]
    assert_is_the_tree(Checkpoints(tmp_path).restore(BLANK)[1])


def test_a_checkpoint_of_another_size_is_not_taken(tmp_path):
    for size in (2, 4):
        Checkpoints(tmp_path).save(5, TREE)
        assert (
            Checkpoints(tmp_path).restore(BLANK | {"steps": [BLANK["steps"][0], np.zeros(size, jnp.bfloat16)]}) is None
        )


def test_the_released_layout_with_an_array_per_leaf_is_continued(tmp_path):
    leaves = {str(number): np.asarray(leaf) for number, leaf in enumerate(jax.tree.leaves(TREE))}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.StandardSave(leaves))
    step, restored = Checkpoints(tmp_path).restore(BLANK)
    assert step == 5
    assert_is_the_tree(restored)
    Checkpoints(tmp_path).save(6, BLANK)
    assert Checkpoints(tmp_path).restore(TREE)[0] == 6
