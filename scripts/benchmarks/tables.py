"""Loading a CSV file, beside `pandas.read_csv` with scikit-learn's preprocessing, at two sizes.

    .venv/bin/python scripts/benchmarks/tables.py [--rows 1000000] [--rounds 3]

The table has 12 number columns, two of them with missing cells, 3 category columns and a text label. Both sides make
the same stratified splits and features. Each load is a fresh process, timed after its imports; memory is the growth of
its peak resident size. Exits with 1 if actbench takes over twice as long, or ten times the rows cost over 11 times.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

Load = Callable[[Path], tuple[int, ...]]


def write_table(path: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    columns = {
        f"x{n}": pa.array(rng.normal(size=rows).round(5), mask=rng.random(rows) < 0.05 * (n < 2)) for n in range(12)
    }
    for name, count in (("region", 12), ("device", 4), ("plan", 3), ("label", 5)):
        columns[name] = pa.array([f"{name}_{n}" for n in range(count)]).take(rng.integers(0, count, rows))
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def with_actbench() -> Load:
    from actbench.config import DataSettings
    from actbench.data import load_dataset

    importlib.import_module("pandas")  # Arrow imports it on first use.
    importlib.import_module("actbench.data.tables")
    return lambda path: load_dataset(DataSettings(source=path.name, target="label"), path.parent).training.train.x.shape


def with_pandas() -> Load:
    import pandas as pd
    from sklearn import compose, impute, model_selection, pipeline, preprocessing

    def load(path: Path) -> tuple[int, ...]:
        frame = pd.read_csv(path)
        y = preprocessing.LabelEncoder().fit_transform(frame.pop("label"))
        rest, test, y_rest, _ = model_selection.train_test_split(frame, y, test_size=0.2, stratify=y, random_state=0)
        train, val = model_selection.train_test_split(rest, test_size=0.25, stratify=y_rest, random_state=0)
        imputer = impute.SimpleImputer(strategy="median", add_indicator=True)
        numbers = frame.select_dtypes("number").columns
        encoder = compose.make_column_transformer(
            (pipeline.make_pipeline(imputer, preprocessing.StandardScaler()), numbers),
            remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        )
        features = [encoder.fit_transform(train), encoder.transform(val), encoder.transform(test)]
        return features[0].shape

    return load


def measure(make: Callable[[], Load], path: Path) -> tuple[float, float, tuple[int, ...]]:
    """Seconds, MiB and the shape of the training features."""
    load, process, finished = make(), psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    shape = load(path)
    seconds = time.perf_counter() - start
    finished.set()
    return seconds, (max(resident) - resident[0]) / 2**20, shape


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sizes, sides = (options.rows // 10, options.rows), {"actbench": with_actbench, "pandas": with_pandas}
    seconds, memory = {}, {}
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        for rows in sizes:
            write_table(path := Path(folder, f"{rows}.csv"), rows)
            rounds = [[pool.apply(measure, (make, path)) for make in sides.values()] for _ in range(options.rounds)]
            for side, results in zip(sides, zip(*rounds, strict=True), strict=True):
                times, peaks, shapes = zip(*results, strict=True)
                seconds[side, rows], memory[side, rows] = statistics.median(times), statistics.median(peaks)
                print(
                    f"{side:9}{rows:>11,} rows {seconds[side, rows]:7.2f} s {memory[side, rows]:7.0f} MiB  {shapes[0]}"
                )
    small, large = (("actbench", rows) for rows in sizes)
    ratio = seconds[large] / seconds["pandas", options.rows]
    growth = seconds[large] / seconds[small], memory[large] / memory[small]
    print(f"actbench takes {ratio:.2f} times as long as pandas and scikit-learn.")
    print(f"Ten times the rows take {growth[0]:.1f} times the time and {growth[1]:.1f} times the memory.")
    return int(ratio > 2 or max(growth) > 11)


if __name__ == "__main__":
    sys.exit(main())
