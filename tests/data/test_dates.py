import datetime

import numpy as np
import pandas as pd
import pytest

from actbench.errors import InputError

START = datetime.datetime(2023, 11, 20, 9, 30)
STEPS = np.random.default_rng(0).permutation(100)
DAYS = [START + datetime.timedelta(days=int(step)) for step in STEPS]
HOURS = [START + datetime.timedelta(hours=5 * int(step)) for step in STEPS]
MONTHS = [datetime.date(1995 + step // 12, step % 12 + 1, 1) for step in STEPS]


def frame(times):
    """A table whose target is each row's place in time."""
    return pd.DataFrame({"when": times, "x": np.sin(STEPS), "y": STEPS + 0.5})


def places(dataset):
    return np.concatenate([split.y[:, 0] for split in dataset.splits.values()]).tolist()


def written(times, form):
    return [time.strftime(form) for time in times]


IN_ORDER = (np.arange(100) + 0.5).tolist()
FORMS = {
    **{
        form: written(DAYS, form)
        for form in (
            *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%y", "%m/%d/%y"),
            *("%d%m%Y", "%m%d%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%a %d/%m/%Y"),
            "%d%b%Y",
        )
    },
    **{
        form: written(HOURS, form)
        for form in ("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p")
    },
    **{form: written(MONTHS, form) for form in ("%Y-%m", "%m/%Y", "%b %Y", "%b-%y")},
    "unpadded": [f"{day.month}/{day.day}/{day.year}" for day in DAYS],
    "serial numbers": 45250.25 + STEPS / 4,
    "serial numbers among dates": [
        45250 + n if n % 2 else f"{day:%Y-%m-%d}" for n, day in zip(STEPS, DAYS, strict=True)
    ],
    "zones": [
        time.replace(tzinfo=datetime.UTC)
        .astimezone(datetime.timezone(datetime.timedelta(hours=row % 3 * 6)))
        .isoformat()
        for row, time in enumerate(HOURS)
    ],
    "quarters": [f"{2000 + step // 4}Q{step % 4 + 1}" for step in STEPS],
    "times of day": [f"{step // 6}:{step % 6}0" for step in STEPS],
}


@pytest.mark.parametrize("times", FORMS.values(), ids=FORMS)
def test_times_as_people_save_them_put_the_rows_in_order(load_frame, times):
    assert places(load_frame(frame(times), time="when", scale=False)) == IN_ORDER


@pytest.mark.parametrize("form", ["%Y%m%d", "%d/%m/%y", "%b %d, %Y", "%d-%b-%y", "%Y-%m-%dT%H:%M:%S"])
def test_dates_are_recognised_with_no_telling_name(load_frame, form):
    with pytest.raises(InputError, match="column 'when' looks like a time"):
        load_frame(frame(written(DAYS, form)))


@pytest.mark.parametrize("times", [HOURS, MONTHS, pd.DatetimeIndex(HOURS, tz="Asia/Tokyo"), pd.Categorical(STEPS)])
def test_a_parquet_file_keeps_its_times(load_file, today, times):
    content = frame(times).to_parquet()
    assert places(load_file("t.parquet", content, target="y", time="when", scale=False, **today)) == IN_ORDER


@pytest.mark.parametrize(("order", "form"), [("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y"), ("dmy", "%d.%m.%y")])
def test_an_ambiguous_order_is_asked_about_and_the_answer_is_followed(load_frame, order, form):
    table = frame(written([datetime.date(2024, step // 10 + 1, step % 10 + 1) for step in STEPS], form))
    with pytest.raises(InputError, match=r'Set data\.date_order to "dmy" for day first or "mdy" for month first'):
        load_frame(table, time="when")
    assert places(load_frame(table, time="when", date_order=order, scale=False)) == IN_ORDER


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("soon", "is no date or time"),
        ("5 Jan", "is no date or time"),
        ("2024-31-01", "is no date or time"),
        ("30/02/2024", "is no date with the day first"),
        ("01/31/2024", "is no date with the day first"),
    ],
)
def test_a_cell_that_is_no_date_is_named(load_frame, cell, problem):
    times = written(DAYS, "%d/%m/%Y")
    times[40] = cell
    with pytest.raises(InputError, match=f"line 42, column 'when': '{cell}' {problem}"):
        load_frame(frame(times), time="when")


def test_a_short_year_that_comes_first_is_not_taken_for_the_day(load_frame):
    table = frame(written(DAYS, "%y-%m-%d"))
    with pytest.raises(InputError, match='"ymd" for year first'):
        load_frame(table, time="when")
    assert places(load_frame(table, time="when", date_order="ymd", scale=False)) == IN_ORDER


def test_an_order_that_the_dates_contradict_is_refused(load_frame):
    with pytest.raises(InputError, match=r"is no date with the month first, as data\.date_order"):
        load_frame(frame(written(DAYS, "%d/%m/%Y")), time="when", date_order="mdy")
