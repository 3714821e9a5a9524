import math
import random

from hypothesis import given
from hypothesis import strategies as st

from graphpass.compilation.search import MAX_BATCH, Probe, largest_fitting


def search(share_of, start=8, *, tells=True):
    tried = []

    def probe(batch):
        tried.append(batch)
        return Probe(share_of(batch) <= 1, share_of(batch) if tells else None)

    return largest_fitting(probe, start), tried


@given(st.integers(0, 10**8), st.sampled_from([1, 8, 128]), st.booleans(), st.integers(0, 999))
def test_the_answer_fits_and_the_next_batch_does_not(limit, step, tells, start):
    def share_of(batch):
        padded = math.ceil(batch / step) * step
        return 0.1 + 0.9 * padded / (limit + 0.5) * random.Random(batch).uniform(1, 1.05)

    found, tried = search(share_of, start, tells=tells)
    assert found == 0 or share_of(found) <= 1
    assert found == MAX_BATCH or (found + 1 in tried and share_of(found + 1) > 1)
    assert len(tried) == len(set(tried)) < 60


def test_linear_memory_takes_few_compilations():
    found, tried = search(lambda batch: 0.01 + batch / 5050.9)
    assert found == 5000
    assert len(tried) <= 10
