import json

import pytest

from actbench.errors import InputError
from actbench.store import StudyFolder, write_bytes
from tests.small import ONE_ARM


def test_a_failed_write_keeps_the_old_content(tmp_path):
    write_bytes(tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write_bytes(tmp_path / "file", "not bytes")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("name", ["notes.txt", "study.json"])
def test_a_folder_that_is_not_a_study_is_left_alone(small, name):
    small.out.mkdir()
    (small.out / name).write_text("{}")
    before = small.snapshot()
    with pytest.raises(InputError, match=r"not a study folder|not actbench's"):
        small.run(*ONE_ARM)
    assert small.snapshot() == before


@pytest.mark.parametrize("out", ["data.npz", "data.npz/inside"])
def test_a_file_is_not_a_folder(small, out):
    with pytest.raises(InputError, match="a file is in the way"):
        small.run(*ONE_ARM, out=out)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "study.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade actbench"):
        StudyFolder(tmp_path).read()


def test_there_is_one_writer_at_a_time(small):
    with StudyFolder(small.out).lock(), pytest.raises(InputError, match="another actbench process"):
        small.run(*ONE_ARM)
    assert len(small.run(*ONE_ARM).runs) == 2


def test_a_finished_folder_keeps_the_weights_of_reported_runs_only(small):
    small.run("activations=relu", "train.checkpoint_seconds=0")
    assert {file.parent.name.partition("-")[2] for file in small.out.rglob("weights.npz")} == {"5", "6"}
    assert not (small.out / "checkpoints").exists()
