"""Both backends against the recorded output of Apache Pulsar's Java selectors."""

import hashlib
import json
from pathlib import Path

import pytest

VECTORS = json.loads(Path(__file__).with_name("selection.json").read_bytes())
RING_SCENARIOS = [scenario for scenario in VECTORS["scenarios"] if scenario["selector"] == "ring"]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def assert_report(report, expect, field):
    if field in expect:
        pairs = {owner: [[r.start, r.end] for r in ranges] for owner, ranges in report.items()}
        assert pairs == expect[field]
    else:
        text = ";".join(
            f"{owner}:" + ",".join(f"{r.start}-{r.end}" for r in report[owner])
            for owner in sorted(report)
        )
        assert sha256(text) == expect[f"{field}_sha256"]


@pytest.mark.parametrize(
    ("field", "first_slot", "size"),
    [("ring_slot", 1, 65535), ("range_slot", 0, 65536)],
)
def test_slots_agree_with_pulsar(selection, field, first_slot, size):
    view = selection.Snapshot(selection._backend.Table(first_slot, size))
    slots = [view.slot(bytes.fromhex(case["key_hex"])) for case in VECTORS["hashes"]]
    assert slots == [case[field] for case in VECTORS["hashes"]]


@pytest.mark.parametrize("scenario", RING_SCENARIOS, ids=lambda scenario: scenario["name"])
def test_ring_agrees_with_pulsar(selection, scenario):
    size = scenario["parameters"]["range_size"]
    ring = selection.HashRing(points=scenario["parameters"]["points"], size=size)

    for step in scenario["steps"]:
        if step["op"] == "add":
            impact = ring.add(step["id"], name=step["name"])
        else:
            impact = ring.remove(step["id"])
        assert_report(impact.lost, step["expect"], "impacted")
        assert_report(ring.ranges(), step["expect"], "assignment")
        table = ",".join([owner or "-" for owner in map(ring.owner, range(1, size + 1))])
        assert sha256(table) == step["expect"]["table_sha256"]

    for key_hex, slot, owner in scenario["lookups"]:
        key = bytes.fromhex(key_hex)
        assert (ring.slot(key), ring.select(key)) == (slot, owner)
