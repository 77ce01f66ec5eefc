"""Groups, times, equal rows, copies of the target and counts, under the defaults of a new study."""

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets

import actbench
from actbench.api import plan
from actbench.data import memory
from actbench.errors import InputError
from scripts.support.tables import ORDINARY, STRUCTURED, dated, patients, random_walk, tripled


def identity(dataset):
    return dataset.training.fingerprint, dataset.test_fingerprint


@pytest.fixture
def rows_of(load_frame):
    """Loads a frame with its row numbers as a further input, and returns the rows of each split."""

    def rows_of(frame, **settings):
        dataset = load_frame(frame.assign(row=np.arange(len(frame))), scale=False, **settings)
        return {name: frame.iloc[split.x[:, -1].astype(int)] for name, split in dataset.splits.items()}

    return rows_of


def share_a_row(dataset):
    seen = [{row.tobytes() for row in split.x} for split in dataset.splits.values()]
    return sum(map(len, seen)) > len(set.union(*seen))


@pytest.mark.parametrize("make", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_table_draws_no_question_and_is_split_as_plain_rows_are(load_frame, rng, make):
    frame = make(rng)
    dataset = load_frame(frame)
    assert identity(dataset) == identity(load_frame(frame, split="random"))
    assert dataset.test_blocks is None
    assert "no group or time shows" in dataset.split_note


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, "classification") for name in ("wine", "breast_cancer", "iris", "digits")),
        ("diabetes", "regression"),
    ],
)
def test_the_tables_of_scikit_learn_draw_no_question_even_with_an_id(load_frame, name, task):
    frame = getattr(sklearn.datasets, f"load_{name}")(as_frame=True).frame
    for each in (frame, frame.assign(id=np.arange(len(frame)))):
        assert load_frame(each, target="target").training.task.name == task


@pytest.mark.parametrize(("answer", "make"), STRUCTURED.values(), ids=STRUCTURED)
def test_a_group_or_a_time_is_asked_about_and_each_answer_works(load_frame, rng, answer, make):
    frame = make(rng)
    key, _, column = answer.removeprefix("data.").split()
    column = column.strip('"')
    for settings in ({}, {"ignore": column}):
        with pytest.raises(InputError) as error:
            load_frame(frame, **settings)
        assert all(part in str(error.value) for part in (answer, "data.group", "data.time", 'data.split = "random"'))
    dataset = load_frame(frame, **{key: column})
    assert repr(column) in dataset.split_note
    assert [(note.kind, note.detail) for note in dataset.columns if note.name == column] == [(key, "no input")]
    assert load_frame(frame, split="random").test_blocks is None


def test_like_rows_whose_targets_are_independent_draw_no_question(load_frame, rng):
    assert load_frame(patients(rng).assign(y=rng.integers(0, 2, 1200))).test_blocks is None


def test_dates_that_pandas_saved_as_an_index_can_be_named(load_file, today, rng):
    frame = random_walk(rng)
    content = frame.set_index(dated(frame.pop("date"))).to_csv()
    with pytest.raises(InputError, match=r'data\.time = "Unnamed: 0"'):
        load_file("t.csv", content, target="y", **today)
    assert load_file("t.csv", content, target="y", time="Unnamed: 0", **today).test_blocks is not None


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_the_splits_keep_their_sizes_and_classes(rows_of, load_frame, seed):
    rng = np.random.default_rng(seed)
    frame = patients(rng).sample(800, random_state=seed)
    frame["y"] = frame["patient_id"] % 10 // 4
    found = rows_of(frame, group="patient_id", split_seed=seed)
    groups = [set(rows["patient_id"]) for rows in found.values()]
    assert sum(map(len, groups)) == frame["patient_id"].nunique()
    assert [len(rows) for rows in found.values()] == pytest.approx([480, 160, 160], abs=8)
    for rows in found.values():
        assert np.bincount(rows["y"]) / len(rows) == pytest.approx(np.bincount(frame["y"]) / 800, abs=0.08)
    assert found["test"].equals(rows_of(frame, group="patient_id", split_seed=seed, val_fraction=0.1)["test"])
    blocks = load_frame(frame, group="patient_id", split_seed=seed).test_blocks
    assert blocks.tolist() == pd.factorize(found["test"]["patient_id"])[0].tolist()


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids, odd: [f"{'pP'[case]}{each}" for each, case in zip(ids, odd, strict=True)],
        lambda ids, odd: [f"{each}{'.0' * case}" for each, case in zip(ids, odd, strict=True)],
        lambda ids, odd: [f"{each}A" for each in ids],
        lambda ids, odd: ids + 10**18,
    ],
)
def test_a_group_is_one_however_it_is_spelled(load_frame, rng, spell):
    frame = patients(rng)
    frame["patient_id"] = spell(frame["patient_id"], np.arange(1200) % 2)
    assert np.bincount(load_frame(frame, group="patient_id").test_blocks).tolist() == [12] * 20


def test_later_rows_are_held_out_and_equal_times_stay_together(rows_of, load_frame, rng):
    frame = random_walk(rng).assign(date=rng.integers(0, 37, 600))
    train, val, test = (rows["date"] for rows in rows_of(frame, time="date").values())
    assert train.max() < val.min() <= val.max() < test.min()
    assert [len(val), len(test)] == pytest.approx([120, 120], abs=12)
    blocks = load_frame(frame, time="date").test_blocks
    assert (np.diff(blocks) >= 0).all()
    assert blocks.max() >= 3
    assert not np.diff(blocks)[np.diff(test) == 0].any()


def test_a_time_is_an_input_only_if_it_is_kept_or_there_is_no_other(load_frame, rng):
    frame = random_walk(rng).assign(date=dated(45000 + np.arange(600)))
    assert load_frame(frame, time="date").training.in_shape == (2,)
    kept = load_frame(frame, time="date", keep="date", scale=False)
    assert kept.test.x[:, 0].tolist() == list(range(45480, 45600))
    assert load_frame(frame[["date", "y"]], time="date").training.in_shape == (1,)


@pytest.mark.parametrize("settings", [{"split": "random"}, {"group": "patient_id"}, {"time": "patient_id"}])
def test_max_held_out_caps_every_kind_of_split(load_frame, rng, settings):
    sizes = [len(split) for split in load_frame(patients(rng), max_held_out=70, **settings).splits.values()]
    assert sizes == ([1060, 70, 70] if "split" in settings else [1080, 60, 60])


def with_cell(frame, column, row, value):
    return frame.astype({column: object}).assign(**{column: lambda it: it[column].mask(it.index == row, value)})


PATIENTS = patients(np.random.default_rng(0))
REFUSED = {
    "no such group": (PATIENTS, {"group": "who"}, "data.group: t.csv has no column 'who'.*'patient_id'"),
    "no such time": (PATIENTS, {"time": "when"}, "data.time: t.csv has no column 'when'"),
    "no column named": (PATIENTS, {"split": "group"}, "data.group is not set"),
    "both": (PATIENTS, {"group": "patient_id", "time": "x0"}, "both set"),
    "another split": (PATIENTS, {"group": "patient_id", "split": "random"}, 'Set data.split to "group", or unset'),
    "the target": (PATIENTS, {"group": "y"}, "data.group names the target"),
    "a kept group": (PATIENTS, {"group": "patient_id", "keep": "patient_id"}, "a group cannot be an input"),
    "kept and ignored": (PATIENTS, {"ignore": "x0", "keep": "x0"}, "both list 'x0'"),
    "an empty group": (
        with_cell(PATIENTS, "patient_id", 7, ""),
        {"group": "patient_id"},
        r"line 9, column 'patient_id': the group is missing \(1 in all\)",
    ),
    "an empty time": (with_cell(PATIENTS, "x0", 7, "NA"), {"time": "x0"}, "line 9, column 'x0': the time is missing"),
    "two groups": (
        PATIENTS.assign(site=PATIENTS.index % 2),
        {"group": "site"},
        r"too few groups in column 'site' \(2\)",
    ),
    "two times": (PATIENTS.assign(at=PATIENTS.index % 2), {"time": "at"}, r"too few distinct times \(2\)"),
    "a class in one group": (
        PATIENTS.assign(y=PATIENTS["y"].mask(PATIENTS["patient_id"] == 3, 2)),
        {"group": "patient_id", "task": "classification"},
        "without the class '2', because only 1 of the groups has it",
    ),
    "a class that comes late": (
        PATIENTS.assign(y=np.where(PATIENTS["patient_id"] < 90, "early", "late")),
        {"time": "patient_id"},
        "leaves the training split without the class 'late', because all its rows lie at other times",
    ),
}


@pytest.mark.parametrize(("frame", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_a_split_that_cannot_be_made_gets_its_cause(load_frame, frame, settings, message):
    with pytest.raises(InputError, match=message):
        load_frame(frame, **settings)


def test_a_source_with_no_columns_refuses_a_group(load, today):
    with pytest.raises(InputError, match="digits has no groups to split by"):
        load("digits", group="writer", **today)


REPEATED = {
    "tripled": (tripled, {}),
    "with an ignored ID": (lambda rng: tripled(rng).assign(id=np.arange(900)), {"ignore": "id"}),
    "with names that get no feature": (lambda rng: tripled(rng).assign(name=[f"n{n}" for n in range(900)]), {}),
    "with other labels": (lambda rng: tripled(rng).assign(y=rng.integers(0, 2, 900)), {}),
    "resampled": (lambda rng: tripled(rng).sample(500, replace=True, random_state=0), {}),
    "with missing cells": (lambda rng: tripled(rng).mask(lambda frame: frame > 2), {}),
    "of one input": (lambda rng: tripled(rng)[["x0", "y"]], {}),
    "of categories": (lambda rng: tripled(rng, 100).map(lambda cell: "ab"[cell > 0]), {}),
    "across groups": (lambda rng: tripled(rng).assign(site=rng.integers(0, 300, 900)), {"group": "site"}),
    "across times": (lambda rng: tripled(rng).assign(at=np.arange(900)), {"time": "at"}),
}


@pytest.mark.parametrize(("make", "settings"), REPEATED.values(), ids=REPEATED)
def test_equal_rows_never_stand_on_both_sides(load_frame, rng, make, settings):
    frame = make(rng)
    dataset = load_frame(frame, **settings)
    assert not share_a_row(dataset)
    assert "repeat another" in dataset.split_note
    assert share_a_row(load_frame(frame, split="random", ignore=list(settings.values())))


def test_rows_that_differ_only_in_a_row_number_stay_together_and_are_one_block(rows_of, load_frame, rng):
    frame = tripled(rng)
    found = rows_of(frame)
    assert [(len(rows), len(rows.drop_duplicates())) for rows in found.values()] == [(540, 180), (180, 60), (180, 60)]
    assert np.bincount(load_frame(frame).test_blocks).tolist() == [3] * 60


def test_rows_of_few_categories_repeat_by_chance_and_are_independent(load_frame, rng):
    deck, sex = rng.integers(0, 4, 2000), rng.integers(0, 2, 2000)
    frame = pd.DataFrame({"deck": deck, "fare": deck * 10, "sex": sex, "y": rng.random(2000) < 0.2 + 0.5 * sex})
    dataset = load_frame(frame)
    assert identity(dataset) == identity(load_frame(frame, split="random"))
    assert "repeat by chance" in dataset.split_note
    assert not dataset.warnings
    assert len(load_frame(frame.assign(at=np.arange(2000)), time="at").test) == 400


@pytest.mark.parametrize("shape", [(8,), (6, 6, 1)])
def test_equal_examples_of_arrays_stay_together(load_arrays, today, rng, shape):
    x, y = rng.normal(size=(100, *shape)), rng.integers(0, 2, 100)
    assert not share_a_row(load_arrays({"x": np.concatenate([x] * 3), "y": np.tile(y, 3)}, **today))
    mirrored = {"x": np.concatenate([x, -x]), "y": np.tile(y, 2)}
    assert identity(load_arrays(mirrored, **today)) == identity(load_arrays(mirrored))


def test_given_test_rows_that_copy_training_are_not_scored_and_change_no_training(load_arrays, today, rng):
    x, y = rng.normal(size=(130, 4)).astype(np.float32), np.arange(130) % 2
    clean = {"x": x[:100], "y": y[:100], "x_test": x[100:], "y_test": y[100:]}
    leaked = clean | {"x_test": x[90:].astype(np.float64), "y_test": y[90:]}
    dataset = load_arrays(leaked, **today)
    assert identity(dataset) == identity(load_arrays(clean, **today)) == identity(load_arrays(clean))
    assert "10 of the test rows repeat" in dataset.split_note
    assert len(load_arrays(leaked, **today | {"split": "random"}).test) == 40
    with pytest.raises(InputError, match="every test row has the inputs of a row in another split"):
        load_arrays(clean | {"x_test": x[:30]}, **today)


ARRAYS = {"x": PATIENTS.filter(like="x").to_numpy(), "y": PATIENTS["y"].to_numpy()}
WHO = PATIENTS["patient_id"].to_numpy()


def test_arrays_carry_their_groups(load_arrays, load_frame, today):
    expected = identity(load_frame(PATIENTS, group="patient_id"))
    assert identity(load_arrays(ARRAYS | {"group": WHO}, **today)) == expected
    named = ARRAYS | {"who": np.array([f"p{each:03}" for each in WHO])}
    with pytest.raises(InputError, match=r"array 'who' looks like a group.*data\.group = \"who\""):
        load_arrays(named, **today)
    dataset = load_arrays(named, group="who", **today)
    assert (identity(dataset), dataset.warnings) == (expected, ())


def test_a_users_source_carries_its_groups(load_frame, tmp_path):
    PATIENTS.to_pickle(tmp_path / "patients.pkl")
    (tmp_path / "mine.py").write_text(
        "import actbench, pandas\n"
        "@actbench.source\n"
        "def visits():\n"
        f"    it = pandas.read_pickle({str(tmp_path / 'patients.pkl')!r})\n"
        "    return {'x': it.filter(like='x'), 'y': it.y, 'group': it.patient_id.map('p{:03}'.format), 'note': {}}\n"
    )
    config = actbench.default_config()
    config.plugins, config.data.source = [str(tmp_path / "mine.py")], "visits"
    found = plan(config, tmp_path / "out")[0].data
    assert (found.fingerprint, found.test_fingerprint) == identity(load_frame(PATIENTS, group="patient_id"))


def test_arrays_carry_their_times(load_arrays, load_frame, today):
    expected = identity(load_frame(PATIENTS, time="patient_id"))
    for times in (WHO, np.datetime64("2024-01-01") + WHO, dated(45000 + WHO, "%d.%m.%Y").astype(str)):
        assert identity(load_arrays(ARRAYS | {"time": times}, **today)) == expected


def test_groups_survive_the_cache_of_arrays_that_do_not_fit(load_arrays, today, tmp_path, monkeypatch):
    expected = load_arrays(ARRAYS | {"group": WHO}, **today)
    monkeypatch.setenv("ACTBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(memory, "host_bytes", lambda: 1000)
    found = load_arrays(ARRAYS | {"group": WHO}, **today)
    assert list((tmp_path / "cache").rglob("blocks"))
    assert (found.split_note, found.test_unit) == (expected.split_note, expected.test_unit)
    assert found.test_blocks.tolist() == expected.test_blocks.tolist()


def halves(cut, **arrays):
    return {f"{key}_{name}": each[rows] for key, each in arrays.items() for name, rows in cut.items()}


CUT = {"train": slice(960), "test": slice(960, None)}
BAD_ARRAYS = {
    "no such array": (ARRAYS, {"group": "who"}, "has no array who"),
    "too short": (ARRAYS | {"group": WHO[1:]}, {}, "for each of the 1,200 examples"),
    "objects": (ARRAYS | {"group": WHO.astype(object)}, {}, "Python objects are never loaded"),
    "missing": (ARRAYS | {"time": np.where(WHO == 1, np.nan, WHO)}, {}, r"time\[12\]: the time is missing \(12 in all"),
    "both": (ARRAYS | {"group": WHO, "time": WHO}, {}, "has both groups and times"),
    "none for the test": (halves(CUT, **ARRAYS) | {"group_train": WHO[:960]}, {}, "has no array group_test"),
    "shared": (halves(CUT, **ARRAYS, group=WHO % 90), {}, "the test split shares 10 of its groups"),
    "too early": (halves(CUT, **ARRAYS, time=-WHO), {}, "the test split does not come after"),
}


@pytest.mark.parametrize(("arrays", "settings", "message"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
def test_bad_groups_and_times_of_arrays_get_their_cause(load_arrays, today, arrays, settings, message):
    with pytest.raises(InputError, match=message):
        load_arrays(arrays, **today | settings)


def test_a_given_test_split_keeps_its_groups(load_arrays, today):
    dataset = load_arrays(halves(CUT, **ARRAYS, group=WHO), **today)
    assert dataset.test_blocks.tolist() == (WHO[960:] - 80).tolist()
    assert [len(split) for split in dataset.splits.values()] == [768, 192, 240]


COPIES = {
    "the same": ("again", lambda y: y > 0, lambda y: y > 0),
    "renamed labels": ("again", lambda y: y > 0, lambda y: np.where(y > 0, "sick", "well")),
    "many renamed labels": ("again", lambda y: [f"c{n % 30}" for n in range(300)], lambda y: np.arange(300) * 7 % 30),
    "rescaled": ("again", lambda y: y, lambda y: 32 - 1.8 * y),
    "with gaps": ("again", lambda y: y, lambda y: np.where(y > 1, np.nan, y)),
    "a namesake on another scale": ("log_y", np.exp, lambda y: y),
}


@pytest.mark.parametrize(("name", "target", "copy"), COPIES.values(), ids=COPIES)
def test_a_copy_of_the_target_is_refused_until_it_is_ignored_or_kept(load_frame, load_file, rng, name, target, copy):
    x, y = rng.normal(size=(2, 300))
    frame = pd.DataFrame({"x": x, name: copy(y), "y": target(y)})
    for split in ("auto", "random"):
        with pytest.raises(InputError, match=f"column '{name}' is a copy of the target.*data.ignore.*data.keep"):
            load_frame(frame, split=split)
    assert load_frame(frame, ignore=name, split="random").training.in_shape == (1,)
    kept = load_frame(frame, keep=name.upper(), split="random")
    assert identity(kept) == identity(load_file("t.csv", frame.to_csv(index=False), target="y"))


def test_a_cause_of_the_target_is_no_copy(load_frame, rng):
    x = rng.normal(size=(2, 300))
    for y in (np.exp(x[0]), x[0] > 0):
        assert not load_frame(pd.DataFrame({"a": x[0], "b": x[1], "y": y})).warnings


def test_a_copy_in_an_array_is_refused_until_it_is_kept(load_arrays, today, rng):
    x = rng.normal(size=(100, 3))
    with pytest.raises(InputError, match=r'input column 2 is a copy.*add "2" to data\.keep'):
        load_arrays({"x": x, "y": 5 * x[:, 2]}, **today)
    assert load_arrays({"x": x, "y": 5 * x[:, 2]}, **today | {"keep": [2]}).training.in_shape == (3,)


COUNTS = {
    "18 values": ("y", lambda rng, x: rng.integers(0, 18, 600)),
    "a thin tail": ("y", lambda rng, x: rng.poisson(1.2, 600)),
    "three values": ("y", lambda rng, x: rng.poisson(0.3, 600).clip(max=2)),
    "a rating": ("y", lambda rng, x: 3 + rng.binomial(6, 0.5, 600)),
    "in order among the inputs": ("y", lambda rng, x: (x + rng.normal(size=600)).argsort().argsort() // 120),
    "by its name": ("num_children", lambda rng, x: rng.integers(0, 3, 600)),
}


@pytest.mark.parametrize(("name", "count"), COUNTS.values(), ids=COUNTS)
def test_a_count_is_never_silently_classes(load_frame, load_file, rng, name, count):
    x = rng.normal(size=600)
    frame = pd.DataFrame({"x": x, "z": rng.normal(size=600), name: count(rng, x)})
    for split in ("auto", "random"):
        with pytest.raises(InputError, match=r'may be a count.*data\.task to "regression".*"classification"'):
            load_frame(frame, target=name, split=split)
    assert load_frame(frame, target=name, task="regression").training.task.name == "regression"
    released = load_file("t.csv", frame.to_csv(index=False), target=name)
    assert identity(released) == identity(load_frame(frame, target=name, task="classification"))
