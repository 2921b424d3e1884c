"""Both backends against the recorded output of Apache Pulsar's Java selectors."""

import hashlib
import json
from pathlib import Path

import pytest

VECTORS = json.loads(Path(__file__).with_name("selection.json").read_bytes())
OPTIONS = {"ring": ["name"], "auto_split": [], "sticky": ["ranges"]}
ERRORS = {
    "no_range_left": "no range is left to split",
    "empty_ranges": "no ranges",
    "inverted_range": "starts after its end",
    "own_overlap": "ranges that overlap",
    "conflict": "conflict with",
}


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


def change(selector, kind, step):
    if step["op"] == "remove":
        return selector.remove(step["id"])
    return selector.add(step["id"], **{option: step[option] for option in OPTIONS[kind]})


@pytest.mark.parametrize("scenario", VECTORS["scenarios"], ids=lambda scenario: scenario["name"])
def test_a_selector_agrees_with_pulsar(selection, scenario):
    kind, parameters = scenario["selector"], scenario["parameters"]
    size = parameters["range_size"]
    if kind == "ring":
        selector = selection.HashRing(points=parameters["points"], size=size)
    else:
        selector = (selection.StickyRanges if kind == "sticky" else selection.AutoSplit)(size=size)
    slots = range(parameters["first_slot"], parameters["last_slot"] + 1)

    for step in scenario["steps"]:
        expect, before = step["expect"], selector.ranges()
        if expect["error"]:
            with pytest.raises(ValueError, match=ERRORS[expect["error"]]):
                change(selector, kind, step)
            assert step["id"] not in selector
        elif kind == "sticky":  # Pulsar reports no impact here, but it follows from the assignment.
            impact, after = change(selector, kind, step), selector.ranges()
            assert impact.lost == {owner: before[owner] for owner in before.keys() - after}
            assert impact.gained == {owner: after[owner] for owner in after.keys() - before}
        else:
            assert_report(change(selector, kind, step).lost, expect, "impacted")
        assert_report(selector.ranges(), expect, "assignment")
        table = ",".join([owner or "-" for owner in map(selector.owner, slots)])
        assert sha256(table) == expect["table_sha256"]

    for key_hex, slot, owner in scenario["lookups"]:
        key = bytes.fromhex(key_hex)
        assert (selector.slot(key), selector.select(key)) == (slot, owner)
