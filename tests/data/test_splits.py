import numpy as np
import pytest

from actbench.config import DataSettings
from actbench.data.splits import carve
from actbench.errors import InputError


@pytest.mark.parametrize("seed", range(10))
def test_splits_share_out_every_row_in_the_classes_proportions(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 60, rng.integers(2, 9))
    strata = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = carve(DataSettings(val_fraction=0.1, test_fraction=0.25, split_seed=seed), strata)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(strata)))
    assert (len(rows["val"]), len(rows["test"])) == (-(-len(strata) // 10), -(-len(strata) // 4))
    assert set(strata[rows["train"]]) == set(strata)
    for name in ("val", "test"):
        counts = np.bincount(strata[rows[name]], minlength=len(sizes))
        assert np.abs(counts - sizes * len(rows[name]) / len(strata)).max() < 1.3


def test_only_the_seed_moves_the_test_rows():
    def test_rows(**settings):
        return carve(DataSettings(**settings), np.arange(100) % 3)["test"].tolist()

    assert test_rows() == test_rows(val_fraction=0) == test_rows(val_fraction=0.5) != test_rows(split_seed=1)


def test_a_fraction_of_zero_omits_the_split_and_rows_keep_their_order():
    rows = carve(DataSettings(val_fraction=0.07, test_fraction=0), np.zeros(100, int))
    assert {name: len(each) for name, each in rows.items()} == {"train": 93, "val": 7}
    assert (np.diff(rows["train"]) > 0).all()


def test_too_few_rows_are_refused():
    with pytest.raises(InputError, match=r"too few rows \(3\)"):
        carve(DataSettings(), np.array([0, 1, 1]))
