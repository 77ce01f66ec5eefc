"""This module records what the process is busy with, for the progress display to show between training steps."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
_current: dict[object, tuple[str, float]] = {}
"""The description of each piece of work in progress, and the share of it that is done, or 0 if that is unknown."""


@contextlib.contextmanager
def doing(description: str) -> Iterator[Callable[[float], None]]:
    """Record a description of the work within this context, or within the function that this decorates.

    The context gives a function that takes the share of the work that is done.
    """
    token = object()

    def show(share: float) -> None:
        _current[token] = description, share

    show(0)
    try:
        yield show
    finally:
        del _current[token]


def counted(description: str, items: Sequence[T]) -> Iterator[T]:
    """Iterate over the items, and meanwhile record a description of the work and the share of it that is done."""
    return weighed(description, items, lambda _: 1, len(items))


def weighed(description: str, items: Iterable[T], size: Callable[[T], int], total: int) -> Iterator[T]:
    """Iterate as `counted` does, over items whose sizes differ and add up to `total`."""
    done = 0
    with doing(description) as show:
        for item in items:
            yield item
            done += size(item)
            show(done / total)


def share() -> float | None:
    """Return the share that is done of the oldest work in progress that reports one, or None."""
    return next((share for _, share in _current.copy().values() if share), None)


def current() -> list[str]:
    """Describe each kind of work in progress on any thread, with the share that its oldest instance has done."""
    shares: dict[str, float] = {}
    for description, share in _current.copy().values():
        shares[description] = shares.get(description) or share
    return [f"{description} ({share:.1%})" if share else description for description, share in shares.items()]
