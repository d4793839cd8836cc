import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.quant.likeness import Sketches, near_duplicates


def partition(labels):
    return {frozenset(np.flatnonzero(labels == label).tolist()) for label in set(labels.tolist())}


@given(st.integers(0, 999), st.integers(3, 12), st.integers(1, 6))
def test_noisy_copies_are_grouped_with_their_source_and_no_other(seed, sources, copies):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(sources), copies))
    view = rng.normal(size=(sources, 64))[labels] + rng.normal(0, 0.1, (len(labels), 64))
    assert partition(near_duplicates([view])) == partition(labels)


def test_a_view_counts_the_same_whatever_its_scale_and_offset(rng):
    labels = np.repeat(np.arange(6), 2)
    alike, unlike = rng.normal(size=(6, 64))[labels], rng.normal(size=(12, 64))
    assert len(partition(near_duplicates([alike]))) == 6
    assert len(partition(near_duplicates([alike * 1e6, unlike + 100]))) == 12


def test_rows_beyond_the_anchors_join_their_groups(rng):
    labels = rng.integers(0, 20, 3000)
    view = rng.normal(size=(20, 64))[labels] + rng.normal(0, 0.05, (3000, 64))
    assert partition(near_duplicates([view])) == partition(labels)


def test_sketches_follow_the_channels_and_merge_across_shards(rng):
    image, sketches, shard = np.float32(rng.normal(size=(1, 8, 4, 4))), Sketches(-3), Sketches(-3)
    sketches.observe(image, 0)
    sketches.observe(image[..., ::-1], 1)
    shard.observe(image[:, ::-1], 2)
    shard.observe(image[:0], 3)
    sketches.merge(shard)
    assert np.allclose(sketches.mean([0]), sketches.mean([1, 3]))
    assert not np.allclose(sketches.mean([0]), sketches.mean([2]), atol=0.1)
    assert sketches.mean([2]).any() and not sketches.mean([3]).any()
