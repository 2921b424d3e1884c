"""The fixture `keyshared_broker`, in runs of pytest on a user's files."""

import sys

pytest_plugins = ["pytester"]

MIXING = """
import asyncio
import pulsar
import pytest

def mix(broker):
    client = pulsar.Client(broker.url)
    consumer = client.subscribe("t", "s", consumer_type=pulsar.ConsumerType.KeyShared)
    producer = client.create_producer(
        "t", "mixer", batching_enabled=True, batching_max_publish_delay_ms=60_000
    )
    for key in "ab":
        producer.send_async(b"", None, partition_key=key)
    producer.flush()
    consumer.receive(30_000)
    client.close()

def test_mixes(keyshared_broker):
    mix(keyshared_broker)

@pytest.mark.filterwarnings("error::keyshared.testing.MixedBatchWarning")
def test_strict(keyshared_broker):
    mix(keyshared_broker)

def test_fails_anyway(keyshared_broker):
    mix(keyshared_broker)
    assert False

@pytest.mark.asyncio
async def test_async_and_fresh(keyshared_broker):
    with pytest.raises(ValueError, match="no subscription"):
        keyshared_broker.backlog("t", "s")
    client = pulsar.Client(keyshared_broker.url)
    await asyncio.gather(
        asyncio.to_thread(keyshared_broker.wait_for_consumers, "t", "s", 1),
        asyncio.to_thread(client.subscribe, "t", "s"),
    )
    client.close()
"""


def test_a_mixed_batch_warns_in_its_own_test_under_xdist(pytester):
    pytester.makepyfile(test_user=MIXING)
    result = pytester.runpytest_subprocess("--numprocesses", "2")
    result.assert_outcomes(passed=2, failed=2, warnings=2)
    summary = result.stdout.str().partition("warnings summary")[2].partition("short test")[0]
    for test in "test_mixes", "test_fails_anyway":
        line = MIXING.lstrip().splitlines().index(f"def {test}(keyshared_broker):") + 1
        assert f"test_user.py::{test}\n" in summary
        assert f"test_user.py:{line}: MixedBatchWarning: producer 'mixer'" in summary
    result.stdout.fnmatch_lines(["FAILED test_user.py::test_strict - *MixedBatch*"])


def test_without_the_extra_only_the_fixture_fails(pytester):
    pytester.makepyfile("def test_plain(): pass\ndef test_broker(keyshared_broker): pass")
    hide = "import sys; sys.modules.update(aiohttp=None, google=None, jwt=None)"
    result = pytester.run(sys.executable, "-c", f"{hide}; import pytest; pytest.main()")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(
        ["E * needs the broker extra (aiohttp, protobuf, PyJWT not found)*"]
    )


def test_unused_it_loads_nothing_but_itself(pytester):
    script = (
        "import sys, pytest; before = set(sys.modules); import keyshared.testing.plugin; "
        "print(*{name for name in sys.modules if name not in before} - sys.stdlib_module_names)"
    )
    loaded = pytester.run(sys.executable, "-c", script).stdout.str().split()
    own = {name for name in loaded if name.startswith("keyshared.testing")}
    assert set(loaded) - own == {"keyshared", "keyshared._checks"}


def test_keyshared_may_be_imported_before_pytest_starts(pytester):
    # pytest does this to the package of every plugin, unless its install is editable.
    pytester.makeconftest("import pytest; pytest.register_assert_rewrite('keyshared')")
    pytester.makepyfile("def test_plain(): pass")
    result = pytester.run(sys.executable, "-c", "import keyshared, pytest; pytest.main()")
    result.assert_outcomes(passed=1, warnings=0)
