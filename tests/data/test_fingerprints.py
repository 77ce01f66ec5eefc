"""Run IDs hash the data's fingerprints, so a file must keep those that a release gave it.

`fingerprints.json` was computed with releases 0.1.0 and 0.2.0, and must never be computed again.
"""

import json
from pathlib import Path

import pytest

from actbench.errors import InputError
from tests.data.untidy import NEVER_MISREAD, ONCE_MISREAD

RELEASED = json.loads(Path(__file__).with_name("fingerprints.json").read_text())


@pytest.fixture
def fingerprints(load_file):
    def fingerprints(file):
        name, content, settings = file
        try:
            dataset = load_file(name, content, **settings)
        except InputError:
            return "refused"
        return f"{dataset.training.fingerprint} {dataset.test_fingerprint}"

    return fingerprints


@pytest.mark.parametrize("name", NEVER_MISREAD)
def test_a_file_that_was_always_read_correctly_keeps_its_fingerprints(fingerprints, name):
    assert fingerprints(NEVER_MISREAD[name]) == RELEASED["0.1.0"][name]


@pytest.mark.parametrize("name", ONCE_MISREAD)
def test_a_file_that_was_once_misread_keeps_the_fingerprints_of_its_correction(fingerprints, name):
    assert fingerprints(ONCE_MISREAD[name]) == RELEASED["0.2.0"][name] != RELEASED["0.1.0"][name]
