import numpy as np
import pytest

from lumen_id.datasets.internal import GAP, HELD_OUT, TRAIN, Span, Split, deal, folds, interleaved_folds


def test_a_block_has_a_gap_on_each_side_that_lies_within_its_run():
    split = Split.of_blocks([500, 10_000], [(0.0, 0.1), (0.5, 0.6)])
    assert split.training == [
        Span(0, slice(60, 240)),
        Span(0, slice(310, 500)),
        Span(1, slice(1100, 4900)),
        Span(1, slice(6100, 10_000)),
    ]
    assert np.bincount(split.parts()[0])[[TRAIN, HELD_OUT, GAP]].tolist() == [370, 100, 30]


@pytest.mark.parametrize("lengths", [[901], [300, 7], [900, 50, 60, 70], [100, 90, 80, 70, 60, 50, 45]])
def test_the_folds_hold_out_every_sample_once(lengths):
    for splits in (folds(lengths, 3), interleaved_folds(lengths, 3, 32)):
        held = np.array([np.concatenate(split.parts()) == HELD_OUT for split in splits])
        assert (held.sum(axis=0) == 1).all()
        assert np.ptp(held.mean(axis=1)) < 0.15


def test_folds_keep_runs_and_groups_whole_unless_one_run_dominates():
    for split in folds([100, 40, 60, 100], 3, groups=["a", "b", "b", "c"]):
        assert [span.run for span in split.held_out] in ([0], [1, 2], [3])
        assert all(len(set(part)) == 1 for part in split.parts())
    assert all(len(split.held_out) == 4 for split in folds([900, 50, 60, 70], 3))


def test_interleaved_blocks_run_on_across_the_ends_of_runs():
    for fold, split in enumerate(interleaved_folds([25, 3, 40], 5, 4)):
        assert np.array_equal(np.concatenate(split.parts()) == HELD_OUT, np.arange(68) // 4 % 5 == fold)


def test_items_with_the_same_key_are_dealt_to_different_folds():
    assert deal(["b", "a", "b", "a", "b", "a"], 3).tolist() == [0, 0, 1, 1, 2, 2]
