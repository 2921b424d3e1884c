"""Policies and schemas: what is taken holds, and the rest is refused."""

import json

import pulsar
import pytest

from tests.broker.server import wait_until

RETENTION = {"retentionTimeInMinutes": 5, "retentionSizeInMB": -1}
PARTITIONED = {
    "allowAutoTopicCreation": True,
    "topicType": "partitioned",
    "defaultNumPartitions": 2,
}


def record(*fields):
    definition = {"type": "record", "name": "Order", "fields": list(fields)}
    return {"type": "AVRO", "schema": json.dumps(definition), "properties": {}}


def test_each_policy_of_a_namespace_is_read_back_and_cleared(place):
    for method, policy, value in [
        ("POST", "retention", RETENTION),
        ("POST", "messageTTL", 60),
        ("POST", "deduplication", True),
        ("POST", "maxUnackedMessagesPerConsumer", 7),
        ("POST", "maxUnackedMessagesPerSubscription", 8),
        ("PUT", "compactionThreshold", 1_000),
        ("POST", "autoTopicCreation", PARTITIONED),
    ]:
        path = f"{place.path}/{policy}"
        assert place.rest.status(method, path, value) == 204, policy
        assert place.rest.get(path) == value
        assert place.rest.status("DELETE", path) == 204, policy
        assert place.rest("GET", path)[::2] == (200, b""), policy


def test_a_topic_overrides_its_namespace(place):
    rest, (_, path) = place.rest, place.topic()
    assert rest.status("POST", f"{path}/messageTTL?messageTTL=5") == 404
    rest.ok("PUT", path)
    rest.ok("POST", f"{place.path}/messageTTL", 60)
    assert rest.get(f"{path}/messageTTL") is None
    assert rest.get(f"{path}/messageTTL?applied=true") == 60
    rest.ok("POST", f"{path}/messageTTL?messageTTL=5")
    wait_until(lambda: rest.get(f"{path}/messageTTL?applied=true") == 5)
    assert rest.get(place.path)["message_ttl_in_seconds"] == 60


def test_bad_values_are_refused(place):
    assert place.rest.status("POST", f"{place.path}/messageTTL", -5) == 412
    assert place.rest.status("POST", f"{place.path}/messageTTL", "soon") == 400
    half = RETENTION | {"retentionSizeInMB": 0}
    assert place.rest.status("POST", f"{place.path}/retention", half) == 400


def test_auto_creation_holds_for_http_lookup(place):
    place.rest.ok("POST", f"{place.path}/autoTopicCreation", PARTITIONED)
    assert len(place.client.get_topic_partitions(place.topic()[0])) == 2
    place.rest.ok("POST", f"{place.path}/autoTopicCreation", {"allowAutoTopicCreation": False})
    with pytest.raises(pulsar.PulsarException):
        place.client.create_producer(place.topic("other")[0])


def test_a_new_namespace_takes_policies_and_grants(place):
    path, grants = f"{place.path}-2", {"app": ["produce"]}
    policies = {"retention_policies": RETENTION, "replication_clusters": ["standalone"]}
    place.rest.ok("PUT", path, policies | {"auth_policies": {"namespace_auth": grants}})
    assert place.rest.get(f"{path}/retention") == RETENTION
    assert place.rest.get(f"{path}/permissions") == grants
    place.rest.ok("DELETE", f"{path}/permissions/app")
    assert place.rest.get(f"{path}/permissions") == {}


@pytest.mark.parametrize(
    ("method", "end", "body", "named"),
    [
        ("POST", "/backlogQuota", {"limitSize": 0, "policy": "producer_exception"}, "backlogQuota"),
        ("POST", "/dispatchRate", {"dispatchThrottlingRateInMsg": 10}, "dispatchRate"),
        ("POST", "/delayedDelivery", {"active": False}, "delayedDelivery"),
        ("POST", "/maxProducersPerTopic", 1, "maxProducersPerTopic"),
        ("POST", "/subscriptionExpirationTime?subscriptionExpirationTime=5", None, "Expiration"),
        ("POST", "/replication", ["standalone", "west"], "geo-replication"),
        ("POST", "/retention", {"retentionTimeInHours": 1}, "retentionTimeInHours"),
        ("POST", "/permissions/app", ["functions"], "functions"),
        ("PUT", "-2", {"backlog_quota_map": {"message_age": {}}}, "backlog_quota_map"),
        ("PUT", "-2", {"encryption_required": True}, "encryption_required"),
        ("PUT", "-2", {"replication_clusters": ["west"]}, "geo-replication"),
        ("PUT", "-2", {"auth_policies": {"destination_auth": {"t": {}}}}, "destination_auth"),
    ],
)
def test_a_policy_that_would_not_hold_is_refused(own_place, method, end, body, named):
    reply = own_place.rest(method, own_place.path + end, body)
    assert reply.status in (400, 412)
    assert named in reply.reason
    assert own_place.rest.get(f"namespaces/{own_place.tenant}") == [own_place.name]


def test_a_limit_that_limits_nothing_is_taken(place):
    rate = {"dispatchThrottlingRateInMsg": -1, "dispatchThrottlingRateInByte": -1}
    rate["ratePeriodInSecond"] = 1
    assert place.rest.status("POST", f"{place.path}/dispatchRate", rate) == 204
    assert place.rest.status("POST", f"{place.path}/maxProducersPerTopic", 0) == 204
    assert place.rest.status("PUT", f"{place.path}-2", place.rest.get(place.path)) == 204


def test_versions_of_a_schema(place):
    rest, path = place.rest, f"schemas/{place.name}/orders"
    first, breaking = record(), record({"name": "total", "type": "int"})
    assert rest.status("GET", f"{path}/schema") == 404
    assert rest.ok("POST", f"{path}/schema", first) == {"version": {"version": 0}}
    assert rest.status("POST", f"{path}/schema", breaking) == 409
    assert rest.status("POST", f"{path}/schema", first | {"schema": "{"}) == 422
    assert rest.ok("POST", f"{path}/compatibility", first)["compatibility"] is True

    strategy = f"{place.path}/schemaCompatibilityStrategy"
    assert rest.get(strategy) == "UNDEFINED"
    assert rest.status("PUT", strategy, "FORWARD") == 204
    rest.ok("POST", f"{path}/schema", breaking)
    assert rest.ok("POST", f"{path}/version", breaking) == {"version": 1}
    assert rest.get(f"{path}/schema")["data"] == breaking["schema"]
    assert rest.get(f"{path}/schema/0")["data"] == first["schema"]
    assert len(rest.get(f"{path}/schemas")["getSchemaResponses"]) == 2
    assert rest.status("DELETE", f"{path}/schema") == 200
    assert rest.status("GET", f"{path}/schema") == 404


def test_a_key_value_schema_is_read_back(place):
    path = f"schemas/{place.name}/pairs/schema"
    pair = {"key": "", "value": json.loads(record()["schema"])}
    types = {"key.schema.type": "STRING", "value.schema.type": "AVRO"}
    place.rest.ok(
        "POST", path, {"type": "KEY_VALUE", "schema": json.dumps(pair), "properties": types}
    )
    assert json.loads(place.rest.get(path)["data"]) == pair


def test_an_uploaded_schema_binds_producers(place):
    name, _ = place.topic()
    place.rest.ok("POST", f"schemas/{place.name}/orders/schema", record())
    with pytest.raises(pulsar.IncompatibleSchema):
        place.client.create_producer(name, schema=pulsar.schema.StringSchema())
