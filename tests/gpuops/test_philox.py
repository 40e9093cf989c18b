import pytest

from gpuops._generator import Draw
from gpuops._numpy import philox
from tests.gpuops import scalar

# Counter, key and output, from Random123's known-answer tests.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_published_answers(counter, key, answer):
    draw = Draw(seed=key[0] + (key[1] << 32), call=counter[2] + (counter[3] << 32))
    assert philox.blocks(draw, counter[0] + (counter[1] << 32), 1).tolist() == [answer]
    assert scalar.philox(counter, key) == answer


def test_the_block_number_carries_into_its_high_word():
    first = 2**32 - 2
    expected = [scalar.word(5, 6, i) for i in range(4 * first, 4 * first + 16)]
    assert philox.blocks(Draw(5, 6), first, 4).ravel().tolist() == expected


def test_chunks_of_words_join_without_a_seam():
    count, covered = 200_003, 0
    chunks = list(philox.words(Draw(7, 8), count))
    assert len(chunks) > 2
    for where, chunk in chunks:
        assert (where.start, where.stop) == (covered, covered + len(chunk))
        assert chunk[0] == scalar.word(7, 8, where.start)
        assert chunk[-1] == scalar.word(7, 8, where.stop - 1)
        covered = where.stop
    assert covered == count
