"""STORM_REQUESTS=1000 runs the full storm, which takes about ten minutes on two cores."""

import os

import pytest

from .storm import Storm

REQUESTS = int(os.environ.get("STORM_REQUESTS", 80))


@pytest.mark.slow
def test_a_storm_gives_no_card_twice_overfills_none_and_leaks_none(machine, as_root, public_python, released):
    python, variables = public_python()
    old = {"PYTHONPATH": f"{released['PYTHONPATH']}:{variables['PYTHONPATH']}"}
    storm = Storm(machine, python, old, seed=18)
    tally = storm.run(REQUESTS, blows=REQUESTS * 3 // 10)
    print(dict(tally))
    assert (tally["twice"], tally["overfilled"]) == (0, 0)
    assert all(tally[kind] for kind in ("old", "whole", "shared", "listed", "beside another"))
    for grab in storm.grabs:
        assert "Traceback" not in grab.err
        assert grab in storm.harmed or grab.returncode == 0, grab.err
    assert tally["ran"] >= len(storm.grabs) - len(storm.harmed)
