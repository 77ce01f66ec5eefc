"""Groups, times, copies and ordinary columns, in the less usual forms in which people save them."""

import json
import re
import uuid

import numpy as np
import pandas as pd
import pytest

from actbench.data.repeats import Hashes
from actbench.errors import InputError
from scripts.support.tables import independent, patients, random_walk, tripled


def test_an_id_with_decimals_is_a_group(load_frame, rng):
    frame = patients(rng)
    with pytest.raises(InputError, match=r'data\.group = "patient_id"'):
        load_frame(frame.assign(patient_id=frame["patient_id"] / 10 + 0.01))


@pytest.mark.parametrize("name", ["patientid", "Patient No", "test_subject", "username"])
def test_ten_subjects_are_groups_under_any_name_for_them(load_frame, rng, name):
    with pytest.raises(InputError, match=f'data\\.group = "{name}"'):
        load_frame(patients(rng, name, count=10, rows=30))


def test_a_binary_id_that_is_no_input_is_still_a_group(load, today, tmp_path, rng):
    frame = patients(rng)
    frame["patient_id"] = [uuid.UUID(int=2**127 + each).bytes for each in frame["patient_id"]]
    frame.to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r'data\.group = "patient_id"'):
        load("t.parquet", target="y", ignore="patient_id", **today)
    assert np.bincount(load("t.parquet", target="y", group="patient_id", **today).test_blocks).tolist() == [12] * 20


def test_an_amount_that_is_mostly_zero_is_no_group(load_frame):
    for rng in map(np.random.default_rng, range(20)):

        def gain(rows, rng=rng):
            return {"gain": np.where(rng.random(rows) < 0.8, 0, rng.integers(1, 10**6, rows))}, 0

        assert load_frame(independent(rng, gain)).test_blocks is None


def test_an_index_in_the_range_of_serial_dates_is_no_time(load_frame, rng):
    frame = independent(rng).sort_values("y")
    assert load_frame(frame.assign(index=20_000 + np.arange(len(frame)))).test_blocks is None


def test_months_with_a_point_are_in_the_order_of_time(load_frame, rng):
    frame = random_walk(rng).assign(date=pd.date_range("1980-01", periods=600, freq="MS").strftime("%m.%Y"))
    dataset = load_frame(frame.assign(x0=np.arange(600)), time="date", scale=False)
    assert dataset.test.x[:, 0].tolist() == list(range(480, 600))


def test_documents_with_packed_dates_are_in_the_order_of_time(load_file, today, rng):
    days = pd.date_range("2023-12-01", periods=40)
    texts = ["".join(rng.choice(list("abcdefgh"), 50)) for _ in days]

    def fingerprint(form):
        lines = [json.dumps({"text": text, "on": day.strftime(form)}) for text, day in zip(texts, days, strict=True)]
        return load_file("t.jsonl", "\n".join(lines), time="on", tokenizer="bytes", **today).test_fingerprint

    assert fingerprint("%d%m%Y") == fingerprint("%Y-%m-%d")


IDS = {
    "id": lambda rng: np.append(np.nan, np.arange(899)),
    "record_no": lambda rng: rng.choice(10**7, 900, replace=False),
}


@pytest.mark.parametrize("name", IDS)
def test_a_gapped_or_scattered_id_hides_no_equal_rows(load_frame, rng, name):
    assert "600 of 900 repeat" in load_frame(tripled(rng).assign(**{name: IDS[name](rng)})).split_note


COPIED = {
    "tripled, less one row": lambda frame: pd.concat([frame] * 3)[1:],
    "tripled, less a tenth": lambda frame: pd.concat([frame] * 3).sample(frac=0.9, random_state=0),
    "with one class repeated": lambda frame: pd.concat([frame, *[frame[frame["y"] == 1]] * 4]),
}


@pytest.mark.parametrize("copy", COPIED.values(), ids=COPIED)
def test_copied_rows_of_few_values_do_not_pass_for_chance(load_frame, rng, copy):
    frame = pd.DataFrame(rng.integers(0, 4, (300, 5)), columns=list("abcde")).assign(y=rng.integers(0, 2, 300))
    seen = [{row.tobytes() for row in split.x} for split in load_frame(copy(frame)).splits.values()]
    assert sum(map(len, seen)) == len(set.union(*seen))


def test_independent_draws_never_pass_for_copies(rng):
    for _ in range(200):
        cells = int(rng.choice([30, 300, 3000]))
        shares = rng.dirichlet(np.full(cells, rng.choice([0.3, 3, 1000])))
        x = rng.choice(cells, cells * int(rng.choice([3, 5, 12])), p=shares).astype(np.uint64)
        assert Hashes(x, np.zeros_like(x), float(shares @ shares)).repeat_naturally


def test_words_for_a_rating_are_a_copy_of_it_in_a_regression_too(load_frame, rng):
    stars = rng.integers(0, 5, 300)
    frame = pd.DataFrame({"x": rng.normal(size=300), "grade": np.array(list("EDCBA"))[stars], "y": stars})
    with pytest.raises(InputError, match="'grade' is a copy of the target"):
        load_frame(frame, task="regression")


def test_a_signals_axis_of_time_chooses_no_split(load_arrays, today, rng):
    arrays = {"x": rng.normal(size=(200, 50)), "y": np.arange(200) % 2}
    dataset = load_arrays(arrays | {"time": np.arange(50.0)}, **today)
    assert dataset.test_fingerprint == load_arrays(arrays).test_fingerprint
    other = arrays | {"groups": np.array(["cases", "controls"])}
    with pytest.raises(InputError, match=r'data\.split = "random"'):
        load_arrays(other, **today)
    assert load_arrays(other, **today | {"split": "random"}).test_fingerprint == dataset.test_fingerprint


def test_an_arrays_group_is_one_in_either_case(load_arrays, today, rng):
    who = np.array([f"{'pP'[row % 2]}{row // 10}" for row in range(200)])
    dataset = load_arrays({"x": rng.normal(size=(200, 3)), "y": rng.normal(size=200), "group": who}, **today)
    assert np.bincount(dataset.test_blocks).tolist() == [10] * 4


@pytest.mark.parametrize(("size", "tokenizer"), [(256, "bytes"), (300, "bpe(vocab=300)")])
def test_a_vocabulary_too_small_for_a_bpe_names_a_tokenizer_that_fits(load_file, rng, size, tokenizer):
    text = "".join(rng.choice(list("abcdefgh "), 5000))
    with pytest.raises(InputError, match=re.escape(f'Set data.tokenizer="{tokenizer}"')):
        load_file("t.txt", text, tokenizer="bpe(vocab=2048)", vocab_size=size)
    assert load_file("t.txt", text, tokenizer=tokenizer, vocab_size=size).training.task.out_dim == size
