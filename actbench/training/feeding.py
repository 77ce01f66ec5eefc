"""Reading streamed data ahead of the device's need."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but a thread reads the next result while the caller uses this one. So at most three exist at once."""
    pool, waiting = concurrent.futures.ThreadPoolExecutor(1), None
    try:
        for item in items:
            ready, waiting = waiting, pool.submit(read, item)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
