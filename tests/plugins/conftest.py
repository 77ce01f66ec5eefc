import shutil
from pathlib import Path

import pytest

from actbench.plugins import load_plugins


@pytest.fixture
def own(small, quick_compilation):
    """The small study, with plugin.py among its plugins."""
    shutil.copy(Path(__file__).with_name("plugin.py"), small.root)
    small.config.write_text(
        small.config.read_text().replace("    return c", '    c.plugins = ["plugin.py"]\n    return c')
    )
    yield small
    load_plugins([])
