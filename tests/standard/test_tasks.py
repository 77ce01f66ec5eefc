"""The standard suite's data and design, which must stay as they are within a version."""

import collections
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_sample_image

from actbench.config import DataSettings
from actbench.data import bundled, load_dataset
from actbench.errors import InputError
from actbench.records import digest
from actbench.standard.tasks import SUITE
from actbench.study.plan import make_plan

PINNED = {
    1: {
        "mlp": "125b47eb49b3ec9b",
        "cnn": "efd94480a6346403",
        "regression": "33aafaddd49130dc",
        "field": "b331452e8d683cdf",
        "llama": "791e22ed63c8d72e",
    }
}
"""By version, a digest of each task's run IDs, test split and rules. Add a version instead of changing a digest."""


def load(source, **settings):
    return load_dataset(DataSettings(source=source, **settings), Path())


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITE.tasks)
def test_a_task_is_that_of_its_version(name):
    manifest = make_plan(SUITE.config(SUITE.tasks[name])).manifest
    settings, keys = manifest.settings, [trial.key for arm in manifest.arms for trial in (arm.swap, *arm.trials)]
    rules = [settings.seeds, settings.tuning_seeds, settings.decision.metric, settings.decision.margin]
    rules += [settings.decision.alpha, settings.decision.settle_at, settings.tune.revision]
    assert manifest.warnings == ()
    assert digest([keys, manifest.data.test_fingerprint, rules]) == PINNED[SUITE.version][name]


def test_a_missing_letter_and_its_neighbours_spell_english():
    data = load("bench_letters").training
    examples = data.train.take(np.arange(20_000))
    one_hot = np.asarray(data.inputs(examples.x))
    assert one_hot.shape == (20_000, *data.in_shape) == (20_000, 6, 27)
    pieces = ("".join(bundled.LETTERS[code] for code in row) for row in np.insert(one_hot.argmax(-1), 3, examples.y, 1))
    assert collections.Counter(pieces).most_common(1)[0][0] in " of the "


def test_the_field_is_the_photographs_brightness_and_no_pixel_is_in_two_splits():
    dataset, brightness = load("bench_photograph"), load_sample_image("china.jpg") @ [0.299, 0.587, 0.114] / 255
    x, y = (np.concatenate([getattr(split, axis) for split in dataset.splits.values()]) for axis in "xy")
    rows, columns = (np.rint((x[:, at] + 1) / 2 * (size - 1)).astype(int) for at, size in ((0, 427), (13, 640)))
    assert len(np.unique(rows * 640 + columns)) == len(x) == brightness.size
    assert np.abs((y[:, 0] + 1) / 2 - brightness[rows, columns]).mean() < 1 / 255


def test_a_noisy_patch_has_its_own_centre_as_the_target():
    data = load("bench_patches").training
    errors = (data.val.x[:, 3:5, 3:5].reshape(-1, 4) - data.val.y) * data.task.unit[0]
    assert (errors.mean(), errors.std()) == pytest.approx((0, 25), abs=1)
    assert (len(data.train), len(data.val)) == (8 * (2 * 53 * 80 - 4000), 2000)


def test_each_digit_is_encoded_once_in_its_own_units():
    dataset = load("bench_digits")
    pixels = np.concatenate([dataset.training.task.in_own_units(s.x, s.y)[1] for s in dataset.splits.values()])
    assert sorted(pixels.tolist()) == sorted(load_digits().data.tolist())
    with pytest.raises(InputError, match=r"data\.head"):
        load("bench_digits", head="softplus")


def test_other_data_than_the_suites_is_flagged(monkeypatch):
    assert load("bench_digits").warnings == ()
    monkeypatch.setattr(bundled, "read_digits", lambda: load_digits().data[1:].astype(np.uint8))
    assert "differs from the standard suite's" in load("bench_digits").warnings[0]
