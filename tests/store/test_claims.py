import subprocess
import sys

import pytest

from actbench.errors import InputError
from actbench.store import StudyFolder

HOLDER = """import sys
from actbench.store import StudyFolder
with StudyFolder(sys.argv[1]).claim(["a-1", "a-2"]):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_claim_keeps_others_off_its_runs_only_and_dies_with_its_process(tmp_path):
    folder = StudyFolder(tmp_path)
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        assert p.stdout.readline() == b"held\n"
        with folder.claim(["a-3", "b-1"]):
            pass
        for names in (["a-3", "a-2"], None):
            with pytest.raises(InputError, match="still at work"), folder.claim(names):
                pass
        p.kill()
    with folder.claim():
        folder.check_usable()


def test_sweeping_takes_half_written_files_only(tmp_path):
    run = tmp_path / "runs" / "a-1"
    run.mkdir(parents=True)
    for file in (run / "record.json", run / ".weights.npz.0.partial", tmp_path / ".study.json.0.partial"):
        file.touch()
    StudyFolder(tmp_path).sweep()
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [run / "record.json"]
