from pathlib import Path

import pytest

from actbench.plugins import load_plugins


@pytest.fixture(autouse=True)
def _quickly(quick_compilation):
    """Other folders test the training loop with the compiler as users have it."""


@pytest.fixture
def plugin():
    """The path of plugin.py, whose models are registered while the test runs."""
    path = Path(__file__).with_name("plugin.py")
    load_plugins([path])
    yield path
    load_plugins([])
