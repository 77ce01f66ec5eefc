"""Token files: their formats, their splits, and what is refused."""

import os

import numpy as np
import pytest

from actbench.data import cache
from actbench.data.tokens import dataset as survey
from actbench.data.tokens import files as shards
from actbench.errors import InputError
from actbench.training.batches import BatchOrder

TOKENS = np.random.default_rng(0).integers(300, size=1000)


def headed(tokens, magic=20240520, version=1, count=None, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens) if count is None else count
    return header.tobytes() + np.asarray(tokens, dtype).tobytes()


def bare(tokens, dtype="<u2"):
    return np.asarray(tokens, dtype).tobytes()


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else np.save(tmp_path / name, content)

    return write


def tokens_of(dataset, split):
    stream = dataset.parts[split].tokens
    return stream.windows(np.array(0), len(stream))


def test_every_format_gives_the_same_data(write, load):
    write(
        {
            "a.bin": bare(TOKENS),
            "b.bin": headed(TOKENS),
            "c.bin": headed(TOKENS, 20240801, 7, dtype="<u4"),
            "d.npy": TOKENS.astype(">i4"),
            "e.npy": TOKENS.reshape(50, 20),
            "parts[1]/s2.bin": headed(TOKENS[:1]),
            "parts[1]/s10.npy": TOKENS[1:650].astype(np.uint16),
            "parts[1]/s11.bin": bare(TOKENS[650:]),
            "parts[1]/._s11.bin": b"\0\5\x16",
            "parts[1]/input.txt": b"The text that the tokens were made from.",
        }
    )
    names = ["a.bin", "b.bin", "c.bin", "d.npy", "e.npy", "parts[1]", "parts*/s*"]
    datasets = [load(name, vocab_size=300) for name in names]
    assert len({(each.training.fingerprint, each.test_fingerprint) for each in datasets}) == 1
    for dataset in datasets:
        assert dataset.warnings == ()
        for split, expected in (("train", TOKENS[:600]), ("val", TOKENS[600:800]), ("test", TOKENS[800:])):
            assert np.array_equal(tokens_of(dataset, split), expected)


def test_windows_cross_shards_and_hold_every_target_once(write, load):
    ends = [0, 1, 5, 300, 301, 703, 1000]
    write({f"s/{n}.bin": bare(TOKENS[ends[n] : ends[n + 1]]) for n in range(6)})
    data = load("s", vocab_size=300).for_context(7).training
    x, y = data.read(BatchOrder(data.n_train, 5, 0, False, True).indices(0, 17))
    assert np.array_equal(x.ravel(), TOKENS[:595])
    assert np.array_equal(y.ravel(), TOKENS[1:596])
    assert np.asarray(data.val.y).ravel().tolist() == [*TOKENS[601:800], -1, -1, -1, -1]
    assert np.array_equal(data.val.x[:].ravel()[:199], TOKENS[600:799])


def test_windows_are_read_beyond_two_to_the_31(tmp_path):
    with (tmp_path / "sparse.bin").open("wb") as stream:
        stream.seek(2 * (2**32 + 5))
        stream.write(bare([7, 8, 9]))
    stream = shards.Stream([shards.Shard.of("sparse.bin", tmp_path / "sparse.bin", "<u2")] * 2)
    assert stream[1:].windows(np.array([2**32 + 4, 2**33 + 12]), 4).tolist() == [[7, 8, 9, 0]] * 2


@pytest.mark.parametrize(
    "names",
    [
        ("train.bin", "val.bin", "test.bin"),
        ("fineweb_train_000001.bin", "fineweb_val_000000.bin", "fineweb_test_000000.bin"),
        ("train/0.bin", "validation/0.bin", "test/0.bin"),
        ("latest.bin", "TinyStories-valid.bin", "wikiTest.bin"),
    ],
)
def test_names_give_files_their_roles(write, load, names):
    write({f"test/{name}": bare(part) for name, part in zip(names, np.split(TOKENS, [500, 900]), strict=True)})
    dataset = load("test", vocab_size=300)
    assert [len(part.tokens) for part in dataset.parts.values()] == [500, 400, 100]
    write({f"test/{names[2]}": bare(TOKENS[950:])})
    changed = load("test", vocab_size=300)
    assert changed.training.fingerprint == dataset.training.fingerprint
    assert changed.test_fingerprint != dataset.test_fingerprint


def test_a_split_without_files_comes_from_the_end_of_training(write, load):
    write({"d/train.bin": bare(TOKENS[:800]), "d/val.bin": bare(TOKENS[800:]), "d/x.bin": b"", "d/meta.pkl": b"."})
    dataset = load("d", test_fraction=0.1)
    assert np.array_equal(tokens_of(dataset, "val"), TOKENS[800:])
    assert np.array_equal(tokens_of(dataset, "test"), TOKENS[720:800])
    assert "are not used: x.bin" in dataset.warnings[0]
    assert f"taken to have {TOKENS.max() + 1} tokens" in dataset.warnings[1]
    assert load("d", test_fraction=0).test is None


ENGLISH = " ".join(np.random.default_rng(0).choice(["the", "of", "and", "to", "in", "that", "we"], 3000)).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.bin", bare([*TOKENS, 300]), "t.bin has the token 300 at position 1,000, beyond the vocabulary of 300"),
        ("t.npy", np.array([1, 2, -100] * 9), "t.npy has the token -100 at position 2"),
        ("t.bin", headed(TOKENS)[:-10], "t.bin: its header promises 1,000 uint16 tokens.* 1,990 .*truncated"),
        ("t.bin", headed(TOKENS, count=999), "t.bin: its header promises 999.*longer"),
        ("t.bin", headed(TOKENS, dtype="<u4"), "t.bin: .*another integer width, of 32 bits"),
        ("t.bin", headed(TOKENS)[:500], "t.bin is truncated: it ends within its header"),
        ("t.bin", headed(TOKENS, version=2), "t.bin has a header .* version 2"),
        ("t.bin", headed(TOKENS, magic=77), "t.bin has a header with the magic number 77"),
        ("t.bin", bare(TOKENS)[:-1], "t.bin has an odd number of bytes"),
        ("t.bin", bare(TOKENS % 3, "<i4"), "t.bin seems to hold 32-bit"),
        ("t.bin", bare(TOKENS * 400, "<u4"), "t.bin seems to hold 32-bit"),
        ("t.bin", bare(TOKENS, "<i8"), "t.bin seems to hold 64-bit"),
        ("t.bin", ENGLISH[:8000], "t.bin seems to hold 8-bit"),
        ("t.bin", b"", "t.bin holds no tokens"),
        ("t.bin", b"PK\3\4" + bytes(50), "t.bin is a zip archive"),
        ("t.bin", bare([5] * 100), "all training tokens are the same"),
        ("t.npy", TOKENS.astype(float), "t.npy holds one array, of float64"),
        ("t.npy", TOKENS.astype(object), "pickled Python objects, which are never loaded"),
        ("t.npy", b"\x93NUMPY\1\0", "t.npy is not a readable .npy"),
        ("d/train_val.bin", bare(TOKENS), "named as both train and val"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(write, load, name, content, message):
    write({name: content})
    with pytest.raises(InputError, match=message):
        load(name, vocab_size=300)


@pytest.mark.parametrize("vocabulary", [2, 65, 256, 512, 4096, 50257, 65536])
@pytest.mark.parametrize("length", [40, 1500, 70_000])
def test_sound_files_are_not_taken_for_another_width(write, load, rng, vocabulary, length):
    zipf = 1 / np.arange(1, vocabulary + 1)
    for shares in (None, zipf / zipf.sum(), rng.permutation(zipf) / zipf.sum()):
        write({"t.bin": bare(rng.choice(vocabulary, length, p=shares))})
        assert load("t.bin", vocab_size=vocabulary).training.task.out_dim == vocabulary


def test_a_split_shorter_than_the_context_is_refused(write, load):
    write({"d/train.bin": bare(TOKENS), "d/val.bin": bare(TOKENS[:16])})
    dataset = load("d", vocab_size=300)
    assert len(dataset.for_context(15).training.val) == 1
    with pytest.raises(InputError, match=r"the val split \(val.bin\) has 16 tokens.* context=16"):
        dataset.for_context(16)


def test_sources_without_training_files_are_refused(write, load):
    write({"d/val_0.bin": bare(TOKENS), "d/val_1.bin": bare(TOKENS)})
    with pytest.raises(InputError, match="none to train on"):
        load("d")
    with pytest.raises(InputError, match="no file of tokens or text matches"):
        load("d/train*.bin")


def test_validation_tokens_that_stand_in_training_draw_a_warning(write, load, rng):
    train, val = rng.integers(300, size=(2, 20_000))
    val[3:5003] = train[777:5777]
    write({"d/train.bin": bare(train), "d/val.bin": bare(val)})
    (warning,) = load("d", vocab_size=300).warnings
    assert warning.startswith("About 25% of the validation text repeats 16 or more tokens")


def test_large_files_are_read_once_and_again_when_they_change(write, load, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SMALL_BYTES", 0)
    reads, surveyed = [], survey._surveyed
    monkeypatch.setattr(survey, "_surveyed", lambda *args: reads.append(1) or surveyed(*args))
    write({"t.bin": bare(TOKENS)})
    first, again = load("t.bin"), load("t.bin")
    assert (len(reads), again.training.fingerprint, again.warnings) == (1, first.training.fingerprint, first.warnings)
    assert again.training.task == first.training.task
    before = (tmp_path / "t.bin").stat()
    while (tmp_path / "t.bin").stat().st_ctime_ns == before.st_ctime_ns:
        write({"t.bin": bare(TOKENS[::-1])})
        os.utime(tmp_path / "t.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load("t.bin").training.fingerprint != first.training.fingerprint


def test_a_file_that_shrinks_while_it_is_in_use_is_not_read(write, load):
    write({"t.bin": bare(TOKENS)})
    data = load("t.bin").training
    write({"t.bin": bare(TOKENS[:10])})
    with pytest.raises(InputError, match=r"t\.bin has changed"):
        data.read(np.array([500]))
