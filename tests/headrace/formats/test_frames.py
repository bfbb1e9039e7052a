import itertools
import random
import struct
import tracemalloc

import pytest

from headrace.formats import frames
from headrace.formats.frames import FrameScanner
from tests.support import corpus


def reader(content):
    return lambda offset, size: bytes(content[offset : offset + size])


def read_in_blocks(content, block_bytes, read=None):
    payloads, damage = [], []
    for start in range(0, len(content), block_bytes):
        stop = min(start + block_bytes, len(content))
        for chunk in FrameScanner(read or reader(content), start, stop, aligned=start == 0):
            payloads += chunk.payloads
            damage += chunk.damage
    return payloads, damage


def awkward_payloads(rng, count):
    kinds = [
        lambda: b"",
        lambda: bytes(rng.randrange(3000)),
        lambda: rng.randbytes(rng.randrange(200)),
        lambda: rng.randbytes(rng.choice([256, 65536, 70_000])),
        lambda: bytes(rng.choice([0, 0, 0, 1]) for _ in range(rng.randrange(99))),
    ]
    return [rng.choice(kinds)() for _ in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_blocks_of_any_size_own_each_record_once(tmp_path, seed):
    rng = random.Random(seed)
    payloads = awkward_payloads(rng, 40)
    content = corpus.write_payloads(tmp_path / "shard", payloads).read_bytes()
    assert b"".join(map(frames.frame, payloads)) == content
    assert read_in_blocks(content, rng.choice([61, 500, 8192, 131072])) == (payloads, [])


@pytest.mark.parametrize("block_bytes", [37, 100, 10_000])
def test_any_flipped_byte_costs_its_own_record_and_is_reported_once(tmp_path, block_bytes):
    payloads = [b"first", b"", b"x" * 130, bytes(20), b"last"]
    path = corpus.write_payloads(tmp_path / "shard", payloads)
    offsets = corpus.record_offsets(path)
    for number, (start, stop) in enumerate(itertools.pairwise(offsets)):
        for at in range(start, stop):
            content = bytearray(path.read_bytes())
            content[at] ^= 1 << at % 8
            found, damage = read_in_blocks(content, block_bytes)
            assert found == payloads[:number] + payloads[number + 1 :]
            assert [(each.offset, each.size) for each in damage] == [(start, stop - start)]


@pytest.mark.parametrize("block_bytes", [23, 10_000])
def test_a_cut_anywhere_inside_a_record_is_reported(tmp_path, block_bytes):
    path = corpus.write_payloads(tmp_path / "shard", [b"a" * 30, b"b" * 30])
    for size in set(range(1, 92)) - {46}:
        found, damage = read_in_blocks(path.read_bytes()[:size], block_bytes)
        assert (len(found), [(each.kind, each.offset) for each in damage]) == (
            size // 46,
            [("truncated", size // 46 * 46)],
        )


def test_bad_bytes_in_any_one_read_lose_nothing(tmp_path):
    """Includes the bytes of a block's first header, which a plain search would pass over."""
    payloads = [b"a" * 40, b"b" * 30_000, b"c" * 20, b"d" * 20]
    path = corpus.write_payloads(tmp_path / "shard", payloads)
    content = path.read_bytes()
    for offset, spoiled_call in itertools.product(corpus.record_offsets(path)[:-1], range(8)):
        calls = itertools.count()

        def read(start, size, offset=offset, spoiled_call=spoiled_call, calls=calls):
            sent = bytearray(content)
            sent[offset + 9] ^= 0xFF * (next(calls) == spoiled_call)
            return bytes(sent[start : start + size])

        assert read_in_blocks(content, 14_000, read) == (payloads, [])


@pytest.mark.parametrize("length", [1 << 60, frames.MAX_RECORD_BYTES + 1])
@pytest.mark.parametrize("block_bytes", [16, 8192])
def test_a_huge_length_is_refused_without_allocating_it(length, block_bytes):
    content = frames.frame(b"ok") + struct.pack("<QI", length, frames._length_checksum(length)) + b"x" * 100
    tracemalloc.start()
    found, damage = read_in_blocks(content, block_bytes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found, [(each.kind, each.offset) for each in damage]) == ([b"ok"], [("record_too_large", 18)])
    assert peak < 1 << 20
