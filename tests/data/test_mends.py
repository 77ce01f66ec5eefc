"""Older study folders are recognised by their data's fingerprints, so those must stay within reach.

`old_fingerprints.json` was computed with the readers as they were before the mends, and must never be computed again.
"""

import contextlib
import json
from pathlib import Path

import pytest

from actbench.config import DataSettings
from actbench.data import load_dataset
from actbench.errors import InputError
from tests.data.untidy import MENDED, UNCONCERNED

OLD = json.loads(Path(__file__).with_name("old_fingerprints.json").read_text())


@pytest.fixture
def fingerprints(tmp_path):
    def fingerprints(file, **options):
        name, content, settings = file
        (tmp_path / name).write_bytes(content)
        dataset = load_dataset(DataSettings(source=name, **settings), tmp_path, **options)
        return f"{dataset.training.fingerprint} {dataset.test_fingerprint}"

    return fingerprints


@pytest.mark.parametrize("name", MENDED)
def test_the_old_reading_is_given_on_request_only(fingerprints, name):
    assert fingerprints(MENDED[name], mended=False) == OLD[name]
    with contextlib.suppress(InputError):
        assert fingerprints(MENDED[name]) != OLD[name]


@pytest.mark.parametrize("name", UNCONCERNED)
def test_data_that_no_mend_concerns_keeps_its_fingerprints(fingerprints, name):
    assert fingerprints(UNCONCERNED[name]) == fingerprints(UNCONCERNED[name], mended=False) == OLD[name]
