"""Random histories of kills, changes, commands and divergence. benchmarks/soak.py runs many more."""

import helpers  # noqa: F401 (it tells the fork server what to import)
import pytest

from benchmarks.histories import History


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_equals_the_unbroken_one_after_each_event(tmp_path, seed):
    assert History(tmp_path, seed).run(n_events=4)["kills"] > 0
