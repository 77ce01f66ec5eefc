"""JAX's settings: the compilation cache across processes, and the use of private modules."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import actbench

SCRIPT = """
import sys, jax, numpy as np
from actbench import runtime

runtime.MOST_CACHED_BYTES = 2**20
runtime.keep_compiled_programs()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
values = [float(jax.jit(lambda x: x**power)(np.float32(2))) for power in map(int, sys.argv[1:])]
print(values, events.count("/jax/compilation_cache/cache_hits"))
"""


@pytest.fixture
def hits(tmp_path):
    def count(powers=(2, 3, 4)):
        """Compile a program for each power in a new process, and count those that come from the cache."""
        environment = os.environ | {"ACTBENCH_CACHE": str(tmp_path / "cache[1]")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-c", SCRIPT, *map(str, powers)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        expected = str([2.0**power for power in powers])
        assert (done.stdout.rpartition(" ")[0], "cache" in done.stderr) == (expected, False), done.stderr
        return int(done.stdout.split()[-1])

    return count


@pytest.mark.slow
def test_half_written_entries_are_compiled_once_more_and_then_found(tmp_path, hits):
    assert hits() == 0
    cut, empty, _ = (tmp_path / "cache[1]" / "compiled").glob("*-cache")
    os.truncate(cut, cut.stat().st_size // 2)
    os.truncate(empty, 0)
    assert [hits(), hits()] == [1, 3]


@pytest.mark.slow
def test_a_full_cache_loses_what_has_gone_unused_for_longest(tmp_path, hits):
    cache = tmp_path / "cache[1]"
    assert hits([2, 3]) == 0
    for entry in (cache / "compiled").glob("*-cache"):
        os.utime(entry, (1000, 1000))
    (cache / "compile-seconds").mkdir()
    others = [cache / "compiled" / "newer-cache", cache / "compiled" / "older-cache", cache / "compile-seconds" / "old"]
    for other, moment in zip(others, (4000, 3000, 2000), strict=True):
        other.write_bytes(bytes(600_000))
        os.utime(other, (moment, moment))
    assert hits([2, 4]) == 1
    assert [other.exists() for other in others] == [True, False, False]
    assert hits([2, 4, 3]) == 2
    assert len(list((cache / "compiled").glob("jit*-cache"))) == 3


def test_only_one_module_imports_jaxs_private_ones():
    root = Path(actbench.__file__).parent
    assert [file.name for file in root.rglob("*.py") if "jax._src" in file.read_text()] == ["runtime.py"]
