"""What the property tests of the parsers share: their settings, awkward values, and a way to damage a text.

Each test tries a few fixed examples. `FUZZ_TIMES=100 pytest tests/fuzz` tries a hundred times as many, at random.
"""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

TIMES = int(os.environ.get("FUZZ_TIMES", "1"))
NUMBERS = st.sampled_from(
    [
        *("0", "1", "2", "3", "8", "64", "0.5", "0.1", "0.01", "0.9", "-1", "-0.0", "2.0", "1e3", "1_000", "0x10"),
        *("1e-12", "1e-45", "1e-300", "5e-324", "1e30", "1e39", "1e300", "1.7976931348623157e308", "-1e308", "1e999"),
        *("0.9999999999999999", "2147483647", "2147483648", "9" * 20, "9" * 400, "-" + "9" * 400),
    ]
)
WORDS = st.sampled_from(
    [
        *("None", "none", "True", "false", "nan", "inf", "auto", "''", "'a'", "' '", "...", "1j", "b'\\xff'"),
        *("'\\ud800'", "'\\0'", "'~nobody-here/a'", repr("a" * 300), repr("a" * 300 + ".json"), "'é\\n'", "'%s{}'"),
    ]
)
_MARKS = [*"()[]{},:='\"\\ \n\t-*.#%/~\0", "\udcff", "\N{SUPERSCRIPT TWO}", "**", "(" * 250, "[" * 1500, "-" * 1500]


def examples(count):
    return settings(
        max_examples=count * TIMES,
        derandomize=TIMES == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def joined(parts, form="{}", most=3, fewest=0):
    """Return texts that list a few parts, with commas, inside `form`."""
    return st.lists(parts, min_size=fewest, max_size=most).map(lambda items: form.format(", ".join(items)))


def filled(forms, *parts):
    return st.builds(str.format, st.sampled_from(forms), *parts)


LITERALS = st.recursive(
    NUMBERS | WORDS,
    lambda inner: joined(inner, "[{}]") | filled(["({}, {})", "{{{}: {}}}", "{{{}, {}}}", "dict(a={})"], inner, inner),
    max_leaves=4,
)


@st.composite
def damaged(draw, texts):
    """Draw a text, and one time in five replace a few of its characters with a mark."""
    text = draw(texts)
    if draw(st.integers(0, 4)) < 4:
        return text
    place = draw(st.integers(0, len(text)))
    return text[:place] + draw(st.sampled_from(["", *_MARKS])) + text[place + draw(st.integers(0, 2)) :]
