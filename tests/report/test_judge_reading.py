"""Any table of scores gives a report or an InputError, and a clean one gives its own numbers in every format."""

import contextlib
import csv
import io
import json
import os

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import actbench
from actbench.errors import InputError

EXAMPLES = int(os.environ.get("ACTBENCH_FUZZ_EXAMPLES", "0"))
"""Set this to fuzz for longer, with new examples."""
seeded = settings(
    max_examples=EXAMPLES or 60,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
ODD = (
    *("", " ", "NA", "nan", "-inf", "1e100", "-1e100", "1e-100", "1e308", "1e999", "5e-324", "0", "-0.0", "-1", "1"),
    *("1,5", "1.000", "0x1F", "1_0", "٣", "²", "9" * 50, "9" * 5000, "70%", "true", "no", "mean", "score", "relu"),
    *(
        '"',
        "a\nb",
        "\ufeff",
        "\0",
        "\ud800",
        "=1+1",
        "'-",
        "$\\x{",
        "<b>",
        "crashed",
        "diverged",
        "sNaN",
        "1e" + "9" * 30,
    ),
)
CELLS = (
    st.sampled_from(ODD) | st.floats() | st.integers() | st.text(max_size=4) | st.sampled_from([None, True, [1], {}])
)
OPTIONAL = {
    "model": "m",
    "steps": 100,
    "params": 10,
    "step_seconds": 0.5,
    "diverged": False,
    "state": "finished",
    "done": True,
    "Score": 1,
}
SUFFIXES = ("csv", "jsonl", "parquet", None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scores")


def saved(rows, suffix, folder, delimiter=","):
    """Return the rows as a file, or as a DataFrame if there is no suffix."""
    if suffix is None:
        return pd.DataFrame(rows, dtype=object)
    file, stream = folder / f"scores.{suffix}", io.StringIO()
    if suffix == "parquet":
        pd.DataFrame(rows).to_parquet(file)
        return file
    if suffix == "csv":
        csv.writer(stream, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        stream.writelines(f"{json.dumps(row)}\n" for row in rows)
    file.write_bytes(stream.getvalue().encode(errors="surrogatepass"))
    return file


@st.composite
def damaged_rows(draw):
    """Draw a sound table, perhaps of a ladder. Then scale a column, change some cells and drop some rows."""
    extra = {name: OPTIONAL[name] for name in draw(st.lists(st.sampled_from(list(OPTIONAL)), max_size=4))}
    rows = [
        {"activation": name, "seed": seed, "score": 3 - size / 2 - lead + (seed * 7 + size + len(name)) % 5 / 100}
        | ({"rung": f"r{size}", "flops": 10.0**size} if size else {})
        | extra
        for size in draw(st.sampled_from([[0], [0], [1, 2, 3]]))
        for name, lead in (("relu", 0), ("other", 0.1))
        for seed in range(3)
    ]
    names = st.sampled_from(list(rows[0]))
    if (name := draw(names)) in ("score", "flops", "steps", "step_seconds", "params"):
        factor = draw(st.sampled_from([1, 0, -1, 1e-99, 1e95]))
        rows = [row | {name: row[name] * factor} for row in rows]
    for _ in range(draw(st.integers(0, 2))):
        start, name, cell = draw(st.integers(0, len(rows) - 1)), draw(names), draw(CELLS)
        for row in rows[start : start + draw(st.sampled_from([1, 1, 3, 6]))]:
            row[name] = cell
    dropped = draw(st.sets(st.integers(1, len(rows)), max_size=3))
    return [row for index, row in enumerate(rows) if index not in dropped]


OPTIONS = st.fixed_dictionaries(
    {"margin": st.sampled_from([0.01, "1%", 0]), "higher_is_better": st.booleans()},
    optional={
        "diverged": st.sampled_from([0, 10, 1e100]),
        "missing_at_random": st.booleans(),
        "unequal_budgets": st.booleans(),
        "max_time_ratio": st.just(1.25),
    },
)
RARE_OPTIONS = st.sampled_from([{}, {}, {}, {}, {"decimal": ","}, {"settle_at": [2, 3]}]) | st.fixed_dictionaries(
    {}, optional={"where": st.dictionaries(st.sampled_from(["seed", "score"]), CELLS, max_size=1)}
)


@seeded
@given(damaged_rows(), st.sampled_from(["csv", "jsonl", None]), OPTIONS, RARE_OPTIONS)
def test_a_damaged_table_gives_a_report_or_a_refusal(folder, rows, suffix, options, rare):
    if suffix == "csv":  # The csv module writes no NUL.
        rows = [{key: str(cell).replace("\0", "") for key, cell in row.items()} for row in rows]
    try:
        found = actbench.judge(saved(rows, suffix, folder), "relu", **options, **rare)
    except InputError:
        return
    report = json.loads(found.report("json"), parse_constant=pytest.fail)
    assert len(report["runs"]) == len(rows) or rare.get("where")
    assert found.report()


@seeded
@given(
    st.lists(
        st.tuples(st.integers(0, 120), st.integers(0, 3), st.sampled_from([*b'",;\t\n\r .-e0\0\xff{}'])), max_size=4
    )
)
def test_a_damaged_file_gives_a_report_or_a_refusal(folder, edits):
    rows = [{"activation": name, "seed": seed, "score": 1 + seed / 7} for name in ("relu", "b") for seed in range(2)]
    for suffix in SUFFIXES[:3]:
        content = bytearray((file := saved(rows, suffix, folder)).read_bytes())
        for start, length, byte in edits:
            content[start : start + length] = [byte]
        file.write_bytes(content)
        with contextlib.suppress(InputError):
            assert "score" in actbench.judge(file, "relu", "1%", True).report()


@seeded
@given(
    st.lists(st.floats(1, 2), min_size=4, max_size=4),
    st.sampled_from([1e-90, 1e-13, 1, -1, 1e90]),
    st.sampled_from(["NA", "null", "a,b;c", 'f("x")', "1.10", "é"]),
    st.sampled_from([(0, 1), (2**63 - 1, 2**63 - 2), ("s2", "s7")]),
    st.sampled_from(SUFFIXES),
    st.sampled_from(",;\t|"),
)
def test_a_clean_table_is_read_to_the_last_digit(folder, scores, unit, name, seeds, suffix, delimiter):
    keys = [(activation, seed) for activation in ("relu", name) for seed in seeds]
    rows = [{"activation": a, "seed": s, "score": unit * score} for (a, s), score in zip(keys, scores, strict=True)]
    found = actbench.judge(saved(rows, suffix, folder, delimiter), "relu", "1%", True).scores
    assert found[["activation", "seed", "score"]].to_dict("records") == rows


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 17), st.sampled_from([1, 1, 3, 9]), st.integers(0, 6), CELLS), max_size=3),
    st.sampled_from(["csv", None]),
    st.fixed_dictionaries(
        {},
        optional={
            "diverged": st.just(0),
            "where": st.just({"state": "COMPLETE"}),
            "diverged_state": st.just("crashed"),
            "keep_latest": st.just(True),
            "select_on": st.just("value"),
            "over": st.just("lr"),
        },
    ).map(
        lambda given: given | {"select_on": "value", "over": "lr"} if given.keys() & {"select_on", "over"} else given
    ),
)
def test_a_damaged_sweep_gives_a_report_or_a_refusal(folder, edits, suffix, options):
    keys = ("number", "params_activation", "params_lr", "params_seed", "value", "score", "state")
    runs = [(name, 10.0**-power, seed) for name in ("relu", "other") for power in range(3) for seed in range(3)]
    rows = [
        dict(zip(keys, (n, *run, loss := abs(n % 9 // 3 - 1) + n % 4 / 50, 3 - loss, "COMPLETE"), strict=True))
        for n, run in enumerate(runs)
    ]
    for start, length, column, cell in edits:
        for row in rows[start : start + length]:
            row[keys[column]] = str(cell).replace("\0", "") if suffix else cell
    with contextlib.suppress(InputError):
        found = actbench.judge(saved(rows, suffix, folder), "relu", 0.01, True, **options)
        assert sum(row["chosen"] for row in json.loads(found.report("json"))["settings"]) in (0, len(found.arms))
        assert found.report()


def test_a_key_that_stands_twice_in_a_line_of_json_is_refused(folder):
    (file := folder / "twice.jsonl").write_text('{"activation": "relu", "seed": 0, "score": 1, "score": 2}', "utf-8")
    with pytest.raises(InputError, match="line 1: the key 'score' stands twice"):
        actbench.judge(file, "relu", "1%", True)
