"""What one training step does on a GPU, counted on tensors without data."""

from benchmarks import counts


def test_the_new_methods_meet_their_counts():
    before, after = counts.count(), counts.count(*counts.NEW_METHODS)
    assert (round(before.convolution_gflop), before.passes_over_votes) == (147, 6)
    assert after.operators <= 70
    assert 40 < after.convolution_gflop <= 45
    assert after.passes_over_votes == 0
