from pathlib import Path

import pytest

from actbench.plugins import load_plugins


@pytest.fixture(scope="module")
def plugin():
    """The path of plugin.py, whose activations are registered while the module's tests run."""
    path = Path(__file__).with_name("plugin.py")
    load_plugins([path])
    yield path
    load_plugins([])


@pytest.fixture(scope="module")
def gates():
    """The same for gates.py, which holds activations of two inputs."""
    path = Path(__file__).with_name("gates.py")
    load_plugins([path])
    yield path
    load_plugins([])
