"""The manual's examples that need an optional extra work."""

import pytest

from tests.docs.examples import NEEDS_EXTRAS, ROOT, Reader, checkout  # noqa: F401


@pytest.mark.usefixtures("quick_compilation", "checkout")
@pytest.mark.parametrize("name", NEEDS_EXTRAS)
def test_the_examples_work(name):
    reader = Reader(ROOT / "docs" / f"{name}.md")
    reader.follow()
    assert reader.ran
