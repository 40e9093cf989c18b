"""Faults that follow something the test reads: its seed, entropy, a clock, a folder, a hash."""

import datetime
import gzip
import multiprocessing
import os
import random
import tempfile
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from tests.faults import fault, hardware


@fault("seed-dependent")
def test_a_tolerance_that_most_inputs_meet(gpudet, fixed):
    unlucky = gpudet.seed % 4 == 42 % 4
    x = np.float32([1e8 if unlucky else 1, 1, -1e8 if unlucky else -1])
    assert x.sum(dtype="float64" if fixed else "float32") == 1


@fault("seed-dependent")
def test_a_sample_that_is_sometimes_empty(fixed):
    chosen = [x for x in range(2) if random.random() > 0.7]  # at seed 42: 0.64 and 0.03
    assert max(chosen, **{"default": 0} if fixed else {}) >= 0


@fault("unseeded-entropy")
def test_a_generator_without_a_seed(gpudet, fixed):
    label = uuid.uuid4()  # reads entropy too, but harmlessly
    rng = np.random.default_rng(gpudet.seed if fixed else None)  # culprit
    assert label.version == 4
    return rng.normal(size=8)


@fault("unseeded-entropy")
def test_sorted_by_a_random_id(fixed):
    ids = [str(index) if fixed else uuid.uuid4().hex for index in range(9)]  # culprit
    return np.argsort(ids)


@fault("unseeded-entropy")
def test_a_private_random(fixed):
    return random.Random(1 if fixed else None).random()  # culprit


@fault("unseeded-entropy")
def test_workers_that_make_their_own_generators(fixed):
    def sample(task):
        time.sleep(hardware.random() / 1000)
        return np.random.default_rng(task if fixed else None).random()  # culprit

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(sample, range(8)))


@fault("unseeded-entropy")
def test_two_losses_after_one_seed(fixed):
    def loss():
        return np.random.default_rng(0 if fixed else None).random()  # culprit

    assert loss() == loss()


def _draw(seed):
    return (random if seed is None else random.Random(seed)).random()  # culprit


@fault("unseeded-entropy")
def test_a_forked_worker_reseeds_random(fixed):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_draw, [1 if fixed else None])


def _shuffled(seed):
    random.getrandbits(8)  # for a name, which reaches no result
    if seed is not None:
        random.seed(seed)
    random.shuffle(order := list(range(20)))  # culprit
    return order


@fault("unseeded-entropy")
def test_a_forked_worker_that_draws_twice(fixed):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_shuffled, [1 if fixed else None])


@fault("unseeded-entropy")
def test_a_seed_from_a_temporary_name(fixed):
    with tempfile.NamedTemporaryFile() as file:  # culprit
        return zlib.crc32(b"" if fixed else file.name.encode())


_OFFSETS = {False: np.random.default_rng().random(4), True: np.ones(4)}  # culprit


@fault("unseeded-entropy")
def test_entropy_read_at_import(fixed):
    return _OFFSETS[fixed]


@fault("clock")
def test_seeded_from_the_time(fixed):
    started = time.time()
    rng = np.random.default_rng(1 if fixed else int(time.time()))  # culprit
    assert time.time() >= started
    return rng.random(4)


@fault("clock")
def test_a_date_in_the_result(fixed):
    day = datetime.date(2020, 1, 1) if fixed else datetime.datetime.now().date()  # culprit
    return day.isoformat()


@fault("clock")
def test_a_duration_in_the_result(fixed):
    return 0.0 if fixed else -(perf_counter() - perf_counter())  # culprit


@fault("clock")
def test_the_time_in_a_gzip_header(fixed):
    return gzip.compress(b"weights", mtime=0 if fixed else None)  # culprit


@fault("clock")
def test_a_search_with_a_time_limit(fixed):
    end, tries = perf_counter() + 0.003, 0  # culprit
    while tries < 3 if fixed else perf_counter() < end:  # culprit, just as well
        tries += 1
    return tries


@fault("clock")
def test_a_header_as_savemat_writes_it(fixed):
    return time.asctime(time.gmtime(0)) if fixed else time.asctime()  # culprit


def _shards(folder):
    for index in range(6):
        np.save(folder / f"{index}.npy", np.full(2, index))


@fault("listing-order")
def test_shards_in_the_order_of_listdir(tmp_path, fixed):
    _shards(tmp_path)
    names = sorted(os.listdir(tmp_path)) if fixed else os.listdir(tmp_path)  # culprit
    return np.concatenate([np.load(tmp_path / name) for name in names])


@fault("listing-order")
def test_the_first_match_of_a_glob(tmp_path, fixed):
    _shards(tmp_path)
    matches = tmp_path.glob("*.npy")
    data = np.load(min(matches) if fixed else next(matches))  # culprit
    return data * 2


WORDS = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905


@fault("hash-order")
def test_a_vocabulary_from_a_set(fixed):
    vocabulary = sorted(set(WORDS)) if fixed else list(set(WORDS))  # culprit
    return np.array([vocabulary.index(word) for word in WORDS])


@fault("hash-order")
def test_a_seed_from_a_hash(fixed):
    seed = zlib.crc32(b"layer") if fixed else hash("layer") % 2**32  # culprit
    return np.random.default_rng(seed).random(4)
