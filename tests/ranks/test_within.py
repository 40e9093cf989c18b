"""`assert_equivalent` on two ranks: one verdict, with data followed through collectives."""

import json

import pytest


def test_two_ranks_reach_one_verdict(launch):
    folder = launch("within")
    found, other = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert found.pop("alone") == {"verdict": "same"}
    assert found == other
    assert found.pop("shards")["verdict"] == "same"
    assert found.pop("swapped shards")["verdict"] == "differs"
    assert found.pop("no reduction")["verdict"] == "differs"
    early = found.pop("read early")
    assert (early["verdict"], early["mark"], early["rank"]) == ("differs", "early", 0)
    assert found.pop("sent")["verdict"] == "rounding"  # what one rank sends has no exact value
    for name, each in found.items():
        if name.startswith("before ") or name == "no collective":
            assert (each["verdict"], each["mark"], each["rank"]) == ("differs", "local fault", 1), (
                name
            )
            assert each["is_confirmed"], name
        else:
            assert each["verdict"] == "rounding", name
            assert each["exact_distance"] == pytest.approx(0, abs=1e-12), name
