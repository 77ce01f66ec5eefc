"""Small files that invite a misreading, and tidy neighbours of theirs. Each is its name, content and settings."""

import io
import struct
import zlib

import numpy as np
import pandas as pd

from actbench.config import DataSettings
from actbench.data.splits import carve

_rng = np.random.default_rng(0)
ROW = np.arange(120)
X, AMOUNT = _rng.normal(size=(2, 120)).round(3)
ROWS = carve(DataSettings(), np.zeros(120, int))
"""The splits of a regression."""
SMOOTHED = 0.9 * np.eye(3)[ROW % 3] + 0.1 / 3
LEVELS = _rng.integers(0, 1024, (12, 10, 4)).astype(np.uint16)


def cycle(*values):
    return np.array(values)[ROW % len(values)]


def with_cell(values, split, value):
    values = np.array(values)
    values[ROWS[split][0]] = value
    return values


def csv(a=X[::-1], y=AMOUNT, **settings):
    return "t.csv", pd.DataFrame({"x": X, "a": a, "y": y}).to_csv(index=False).encode(), {"target": "y"} | settings


def parquet(a=X[::-1], y=AMOUNT, **settings):
    return "t.parquet", pd.DataFrame({"x": X, "a": a, "y": y}).to_parquet(), {"target": "y"} | settings


def npz(a=X[::-1], y=AMOUNT, **settings):
    np.savez(buffer := io.BytesIO(), x=np.column_stack([X.astype(a.dtype), a]), y=y)
    return "t.npz", buffer.getvalue(), settings


def png16(levels, extra=(), **settings):
    """A 16-bit PNG, written from the specification. Each row is stored as its difference from the one above."""
    height, width, channels = levels.shape
    rows = np.ascontiguousarray(levels, ">u2").reshape(height, -1).view(np.uint8)
    filtered = np.column_stack([np.full(height, 2, np.uint8), np.diff(rows, axis=0, prepend=np.uint8(0))])
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = [(b"IHDR", header), *extra, (b"IDAT", zlib.compress(filtered.tobytes())), (b"IEND", b"")]
    framed = (
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )
    return "t.png", b"\x89PNG\r\n\x1a\n" + b"".join(framed), settings


MARKED = np.where(ROW % 10 == 0, -999.9, X[::-1])
ONCE_MISREAD = {
    "rounded constant": csv(with_cell(cycle(0.3, 0.1 + 0.2), "test", 0.3001)),
    "rounded constant in float32": npz(cycle(0.3, 0.30000004).astype(np.float32)),
    "rounded constant target": csv(y=cycle(1000.3, 1000.1 + 0.2 + 1e-13)),
    "huge held-out cell": csv(with_cell(X[::-1], "val", 1e38)),
    "huge held-out target": npz(y=with_cell(AMOUNT, "test", 1e12)),
    "huge unscaled cell": npz(with_cell(X[::-1], "train", 1e30), scale=False),
    "spelled classes": csv(y=cycle("1.1", "1.10", "01", "1"), categorical=["y"]),
    "spelled categories": parquet(pd.Categorical(cycle("1.1", "1.10", "01", "1"))),
    "categorical input": parquet(pd.Categorical(cycle(5, 10, 200))),
    "categorical target": parquet(y=pd.Categorical(ROW % 24 * 10)),
    "float32 marker": parquet(MARKED.astype(np.float32), missing=["-999.9"]),
    "soft labels": npz(y=SMOOTHED),
    "16-bit colour": png16(LEVELS[..., :3]),
    "16-bit colour key": png16(LEVELS[..., :1], [(b"tRNS", struct.pack(">H", LEVELS[0, 0, 0]))]),
}
NEVER_MISREAD = {
    "constant": csv(with_cell(np.full(120, 0.3), "test", 0.3001)),
    "large offset": npz(1e9 + X[::-1]),
    "close whole numbers": npz((1.6e7 + ROW % 3).astype(np.float32)),
    "small unit": csv(X[::-1] * 1e-20),
    "outlier": csv(with_cell(X[::-1], "val", 1e4)),
    "unscaled": csv(MARKED, scale=False),
    "numbered classes": csv(y=ROW % 12),
    "padded classes": csv(cycle("10", "9", "", "1.50"), cycle("01", "02", "10", "1e11"), categorical=["a", "y"]),
    "categorical target that was classes": parquet(y=pd.Categorical(ROW % 12)),
    "categorical target as a regression": parquet(y=pd.Categorical(ROW % 12), task="regression"),
    "marker": csv(MARKED, missing=["-999.9"]),
    "marker beside a round number": csv(cycle(1e8, 99999999, 5), missing=["99999999"]),
    "one-hot labels": npz(y=np.eye(3)[ROW % 3]),
    "shares as a regression": npz(y=SMOOTHED, task="regression"),
    "several targets": npz(y=np.column_stack([AMOUNT, X**2])),
    "repeated text": ("t.txt", bytes(_rng.integers(97, 123, 200, np.uint8)) * 5, {}),
    "16-bit grey": png16(LEVELS[..., :1]),
    "8-bit colour saved in 16": png16(LEVELS // 4 * 257),
}
