"""Files that invite a misreading give the right values, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.special import log_softmax
from sklearn import metrics as reference
from sklearn.linear_model import Ridge

from actbench.data import memory
from actbench.data.dataset import describe
from actbench.errors import InputError
from actbench.tasks.scoring import Scorer
from tests.data.untidy import (
    AMOUNT,
    LEVELS,
    MARKED,
    NEVER_MISREAD,
    ONCE_MISREAD,
    ROW,
    SMOOTHED,
    X,
    csv,
    cycle,
    npz,
    parquet,
    png16,
    with_cell,
)
from tests.small import ONE_ARM, arrays

WHOLE = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture
def read(load_file):
    return lambda file, **more: load_file(file[0], file[1], **file[2] | more)


def warned(dataset, words):
    return any(words in warning for warning in dataset.warnings)


@pytest.mark.parametrize("write", [csv, parquet, npz])
@pytest.mark.parametrize(
    "values",
    [cycle(0.3, 0.1 + 0.2), cycle(0.3, 0.30000004).astype(np.float32), cycle(0.3, float(np.float32(0.3)))],
    ids=["float64", "float32", "both"],
)
def test_a_constant_with_rounding_error_scores_as_a_constant(read, write, values):
    def rmse(dataset):
        train, test = dataset.training.train, dataset.test
        return reference.root_mean_squared_error(test.y, Ridge().fit(train.x, train.y).predict(test.x))

    dataset = read(write(with_cell(values, "test", 0.3001)))
    assert np.abs(dataset.test.x[:, 1]).max() == pytest.approx(1e-4, rel=0.01)
    assert rmse(dataset) == pytest.approx(rmse(read(write(np.full(120, 0.3)))), rel=1e-4)
    assert warned(dataset, "differs from 0.3 by rounding error only")


def test_a_large_constant_with_rounding_error_stays_small(read):
    assert np.abs(read(npz(cycle(1e25, np.nextafter(1e25, 0)))).training.train.x[:, 1]).max() < 1e-12


@pytest.mark.parametrize("name", ["large offset", "close whole numbers", "small unit"])
def test_real_but_small_differences_are_standardised(read, name):
    assert read(NEVER_MISREAD[name]).training.train.x[:, 1].std() == pytest.approx(1, rel=1e-4)


REFUSED = {
    "target": (ONCE_MISREAD["rounded constant target"], "the target 'y' is 1000.3 in every training row"),
    "val cell": (ONCE_MISREAD["huge held-out cell"], r"column 'a' has the value 1e\+38 in the val split"),
    "test cell": (parquet(with_cell(X, "test", -1e9)), r"column 'a' has the value -1e\+09 in the test split"),
    "array cell": (npz(with_cell(X, "val", 1e300)), r"input column 1 has the value 1e\+300 in the val split"),
    "unscaled": (csv(with_cell(X, "val", 1e38), scale=False), r"column 'a' has the value 1e\+38"),
    "beside noise": (csv(with_cell(cycle(0, 0.1 + 0.2 - 0.3), "test", 1e-4)), "column 'a' has the value 0.0001"),
    "unscaled training": (
        ONCE_MISREAD["huge unscaled cell"],
        r"input column 1 is too large for float32: it reaches 1e\+30",
    ),
    "held-out target": (ONCE_MISREAD["huge held-out target"], r"the target has the value 1e\+12 in the test split"),
    "huge target": (csv(y=with_cell(AMOUNT, "val", 1e38)), r"the target 'y' reaches 1e\+38"),
    "soft binary": (npz(y=np.array([[0.9, 0.1], [0.1, 0.9]])[ROW % 2], task="binary"), "binary needs one label a row"),
    "bad soft row": (npz(y=with_cell(SMOOTHED, "val", 0.5), task="classification"), r"y\[\d+\]: soft .* sum to 1.5"),
    "equal soft rows": (npz(y=np.full((120, 2), 0.5)), "the same in every training row"),
}


@pytest.mark.parametrize(("file", "message"), REFUSED.values(), ids=REFUSED)
def test_values_that_would_decide_a_score_are_refused_by_column(read, file, message):
    with pytest.raises(InputError, match=message):
        read(file)


def test_a_huge_pixel_is_refused_by_channel(load_arrays, rng):
    x = rng.normal(size=(2, 20, 5, 5, 3))
    x[1, 7, 2, 2, 1] = 1e38
    with pytest.raises(InputError, match=r"input channel 1 has the value 1e\+38 in the test split"):
        load_arrays({"x_train": x[0], "y_train": ROW[:20] % 2, "x_test": x[1], "y_test": ROW[:20] % 2})


def test_milder_outliers_and_those_in_training_are_pointed_out(read):
    assert warned(read(NEVER_MISREAD["outlier"]), "Column 'a' has the value 10000 in the val split")
    assert warned(read(csv(with_cell(X, "train", 1e38))), "column 'a' reaches 1e+38")
    assert read(csv(np.exp(2 * X[::-1]))).warnings == ()


SPELLINGS = {
    "versions": ("1.1", "1.10", "01", "1"),
    "exponents": ("1e3", "1000", "1E3", "+1000"),
    "beyond float64": (9007199254740992, 9007199254740993, 9007199254740994, 5),
    "no twins": ("1.10", "1.2", "007", "8"),
}


@pytest.mark.parametrize("write", [csv, parquet])
@pytest.mark.parametrize("labels", SPELLINGS.values(), ids=SPELLINGS)
def test_categories_keep_their_spelling(read, write, labels):
    dataset = read(write(cycle(*labels), cycle(*labels), categorical=["A", "y"], **WHOLE))
    train = dataset.training.train
    assert [dataset.classes[label] for label in train.y] == cycle(*labels).astype(str).tolist()
    np.testing.assert_array_equal(train.x[:, 1:] @ train.x[:, 1:].T, ROW[:, None] % 4 == ROW % 4)


def test_two_spellings_of_a_number_are_pointed_out_either_way(read):
    file = csv(y=cycle("1", "01", "2"))
    merged, apart = read(file), read(file, categorical=["y"])
    assert (merged.classes, apart.classes) == (("1", "2"), ("01", "1", "2"))
    assert warned(merged, "'01' and '1' spell the same number, and are read as one class")
    assert warned(apart, "'01' and '1' spell the same number, and are kept apart")


@pytest.mark.parametrize("values", [ROW % 24 * 10, ROW % 24 / 4], ids=["whole", "fractions"])
@pytest.mark.parametrize("writer", ["pandas", "arrow", "pandas metadata alone"])
def test_a_categorical_parquet_column_is_categories(load_file, values, writer):
    table = pa.Table.from_pandas(pd.DataFrame({"a": pd.Categorical(values), "y": pd.Categorical(values)}))
    if writer == "arrow":
        table = table.replace_schema_metadata()
    elif writer == "pandas metadata alone":
        table = pa.table({"a": values, "y": values}, metadata=table.schema.metadata)
    pq.write_table(table, buffer := io.BytesIO())
    dataset = load_file("t.parquet", buffer.getvalue(), target="y", **WHOLE)
    np.testing.assert_array_equal(dataset.training.train.x, pd.get_dummies(values))
    assert [float(dataset.classes[label]) for label in dataset.training.train.y] == values.tolist()


MARKERS = {
    "float32": parquet(MARKED.astype(np.float32), missing=["-999.9"]),
    "float16": parquet(MARKED.astype(np.float16), missing=["-999.9"]),
    "once float32": csv(MARKED.astype(np.float32).astype(float), missing=[-999.9]),
    "decimal": parquet([Decimal(f"{value:.3f}") for value in MARKED], missing=["-999.9"]),
    "whole": parquet(np.where(MARKED < -999, 99999999, MARKED).astype(np.float32), missing=["99999999"]),
    "fill value": parquet(np.where(MARKED < -999, 9.96921e36, MARKED).astype(np.float32), missing=["9.96921e36"]),
    "decimal comma": (
        "t.csv",
        pd.DataFrame({"x": X, "a": MARKED, "y": AMOUNT}).to_csv(sep=";", decimal=",", float_format="%.3f"),
        {"target": "y", "decimal": ",", "missing": ["-999,9"]},
    ),
}


@pytest.mark.parametrize("file", MARKERS.values(), ids=MARKERS)
def test_a_missing_marker_is_found_at_the_columns_precision(read, file):
    x = read(file, **WHOLE).training.train.x
    np.testing.assert_array_equal(x[:, 2], ROW % 10 == 0)
    filled = np.where(ROW % 10 == 0, np.median(MARKED[ROW % 10 > 0]), MARKED)
    np.testing.assert_allclose(x[:, 1], (filled - filled.mean()) / filled.std(), atol=2e-3)


def test_soft_labels_are_scored_by_cross_entropy_and_their_likeliest_class(read, rng):
    y, outputs = rng.dirichlet(np.ones(3), 120), rng.normal(size=(120, 3)).astype(np.float32)
    dataset = read(npz(y=y, **WHOLE))
    task, stored = dataset.training.task, dataset.training.train.y
    scorer = Scorer.of(task, {"macro_f1": None})
    assert scorer.summarise(jax.device_get(jax.jit(scorer.columns)(outputs, stored))) == pytest.approx(
        {
            "loss": -(y * log_softmax(outputs, axis=1)).sum(axis=1).mean(),
            "accuracy": reference.accuracy_score(y.argmax(1), outputs.argmax(1)),
            "macro_f1": reference.f1_score(y.argmax(1), outputs.argmax(1), average="macro"),
        },
        rel=1e-5,
    )
    assert task.loss(task.constant_outputs(stored), stored) == pytest.approx(-y.mean(0) @ np.log(y.mean(0)), rel=1e-5)
    assert [each["train"] for each in describe(dataset, "")["classes"]] == np.bincount(y.argmax(1)).tolist()
    assert warned(dataset, "read as soft labels")


def test_smoothed_labels_may_be_rounded_and_tested_against_one_hot_rows(load_arrays):
    given = {"x_train": X, "y_train": SMOOTHED.round(2), "x_test": AMOUNT, "y_test": np.eye(3, dtype=int)[ROW % 3]}
    dataset = load_arrays(given, task="classification")
    np.testing.assert_allclose(np.sort(dataset.training.val.y), [[3 / 99, 3 / 99, 93 / 99]] * 24, rtol=1e-6)
    assert np.bincount(dataset.training.val.y.argmax(1)).tolist() == [8, 8, 8]
    np.testing.assert_array_equal(dataset.test.y, given["y_test"])
    assert dataset.warnings == ()


@pytest.mark.parametrize(
    "y",
    [
        cycle(0.05, 0.95),
        np.where(SMOOTHED > 0.5, 0.9, 0.1),
        SMOOTHED < 0.5,
        with_cell(SMOOTHED, "val", 0),
        np.sign(SMOOTHED - 0.5),
        cycle(1, 2, (0.1 + 0.2) * 10),
    ],
    ids=["one column", "not normalised", "several ones", "an empty row", "signs", "rounding error"],
)
def test_labels_that_are_no_distributions_are_not_silently_a_regression(read, y):
    file = npz(y=y.astype(float))
    assert warned(read(file), "look like labels, but are read as a regression")
    assert not warned(read(file, task="regression"), "look like labels")


def test_a_label_that_may_mean_unlabelled_is_pointed_out(read):
    assert warned(read(npz(y=cycle(-1, 0, 1, 2))), "The label -1 is read as a class")
    assert warned(read(csv(y=cycle(-100, 0, 1))), "The label -100 is read as a class")
    assert read(npz(y=cycle(-1, 0, 1))).warnings == ()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_picture_keeps_every_level(read, channels):
    levels = LEVELS[..., :channels].copy()
    colour, alpha = levels[..., : 3 if channels > 2 else 1] / 65535, 1
    if channels % 2 == 0:
        levels[..., -1] += 60_000
        alpha = levels[..., -1:] / 65535
    dataset = read(png16(levels, **WHOLE))
    expected = (colour * alpha + 1 - alpha).reshape(120, -1)
    np.testing.assert_allclose((dataset.training.train.y + 1) / 2, expected, atol=1e-7)
    assert warned(dataset, "of 65,535")


@pytest.mark.parametrize("channels", [1, 3])
def test_a_16_bit_picture_is_turned_upright_and_its_colour_key_is_transparent(read, channels):
    levels, exif = LEVELS[..., :channels], Image.Exif()
    exif[0x0112] = 6  # To show it, turn it a quarter clockwise.
    chunks = [(b"tRNS", struct.pack(f">{channels}H", *levels[0, 0])), (b"eXIf", exif.tobytes()[6:])]
    expected = np.where((levels == levels[0, 0]).all(axis=-1, keepdims=True), 1, levels / 65535)
    y = read(png16(np.rot90(levels), chunks, **WHOLE)).training.train.y
    np.testing.assert_allclose((y + 1) / 2, expected.reshape(120, -1), atol=1e-7)


def test_an_animation_is_pointed_out(load_file):
    first, second = (Image.fromarray((LEVELS[..., channel] // 4).astype(np.uint8)) for channel in (0, 1))
    first.save(buffer := io.BytesIO(), "PNG", save_all=True, append_images=[second])
    assert warned(load_file("a.png", buffer.getvalue()), "only the first is fitted")


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".BZ2", bz2), (".xz", lzma)])
@pytest.mark.parametrize("file", [csv(), NEVER_MISREAD["repeated text"]], ids=["table", "text"])
def test_compressed_text_is_read_and_damage_is_named(read, file, suffix, module):
    name, content, settings = file
    packed = module.compress(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    assert read((name + suffix, packed, settings)).training.fingerprint == read(file).training.fingerprint
    for damaged in (packed[:-30], packed[:20] + bytes(30) + packed[50:], content):
        with pytest.raises(InputError, match="is damaged, or is not compressed"):
            read((name + suffix, damaged, settings))


def test_a_compressed_file_counts_against_memory_at_its_full_size(load_file, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**20)
    with pytest.raises(InputError, match=r"needs 5\.0 MiB"):
        load_file("t.csv.gz", gzip.compress(b"a,y\n" * 2**18), target="y")


def workbook():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("source", "path", "content", "message"),
    [
        ("t.XLSX", None, workbook(), "is a spreadsheet.*Export its sheet as CSV"),
        ("t.csv", None, workbook(), "is a spreadsheet or a zip archive"),
        ("t.csv", None, gzip.compress(b"a,y"), "Add .gz to its name"),
        ("t.csv", None, parquet()[1], "is a Parquet file"),
        ("t.tar.gz", None, b"", "is an archive"),
        ("t.pkl", None, b"", "is a pickle"),
        ("t.json.gz", None, b"", "The file types are .bin, .csv, .jpeg"),
        ("digit", "digit/seven/1.png", b"", "digit is a folder of pictures.*two or more classes"),
        ("pets/train", "pets/train/1.JPG", b"", "is a folder of pictures"),
        ("t.parquet", "t.parquet/part-0.parquet", b"", "is a folder, and a source is one file"),
        ("toy", "toy/1.0.0/dataset_info.json", b"", "Write tfds:NAME"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_for_what_it_is(tmp_path, load, source, path, content, message):
    (file := tmp_path / (path or source)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(source, target="y")


@pytest.mark.slow
def test_a_study_on_smoothed_labels_is_one_with_label_smoothing(small):
    """Smoothing the labels in the file minimises the same loss as `train.label_smoothing`."""
    smoothed = small.run(*ONE_ARM, "train.label_smoothing=0.1", out="hard").study
    small.write_data(
        y_train=0.9 * np.eye(3)[arrays()["y_train"]] + 0.1 / 3,
        **{key: np.eye(3)[arrays()[key]] for key in ("y_val", "y_test")},
    )
    soft = small.run(*ONE_ARM, test=True).study
    losses = [sorted(run.val.metrics["loss"] for run in study.runs.values()) for study in (smoothed, soft)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert len(soft.tests) == 2
