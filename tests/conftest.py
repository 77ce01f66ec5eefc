import gc
import os
import shutil
import signal
import tempfile
import uuid
from collections import Counter

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 20)  # As in the command, since tracing makes many objects that live on.
    # Workers and subprocesses inherit the variables, so one run shares one cache and leaves the user's alone.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "ACTBENCH_CACHE" not in os.environ:
        cache = os.environ["ACTBENCH_CACHE"] = tempfile.mkdtemp(prefix="actbench-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    state = os.environ["ACTBENCH_STATE"] = tempfile.mkdtemp(prefix="actbench-state-")
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    # `transformers` copies a model's code into this folder, and a process can import from only one.
    os.environ["HF_MODULES_CACHE"] = f"{state}/modules"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: give --slow to run it"))
    # A worker takes a file at a time. The long files go first, so that none is left to run alone at the end.
    sizes = Counter(item.path for item in items)
    slow = {item.path for item in items if item.get_closest_marker("slow") and not item.get_closest_marker("skip")}
    items.sort(key=lambda item: (item.path not in slow, -sizes[item.path]))


def fresh_state():
    """Keep the looks that are taken meanwhile from all others. The folder is made only if there is one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTBENCH_STATE", f"{os.environ['ACTBENCH_STATE']}/{uuid.uuid4().hex[:8]}")
        yield


state_of_module = pytest.fixture(fresh_state, scope="module", autouse=True, name="state_of_module")
state_of_test = pytest.fixture(fresh_state, autouse=True, name="state_of_test")


@pytest.fixture(scope="session", autouse=True)
def steady_clock():
    """Profiles and matched time read a clock that other tests, running beside this one, cannot disturb."""
    from actbench.training import timing
    from tests.clocks import Ticking

    timing.CLOCK = Ticking()


@pytest.fixture(autouse=True)
def interruptible():
    """Let Ctrl-C raise. A shell's background job ignores it, and a test of the command may leave its own handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def quick_compilation():
    """Compile without LLVM's optimisations, which take most of the time of a test that trains little or nothing."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def small(tmp_path):
    from tests.small import SmallStudy

    return SmallStudy(tmp_path)
