"""Pulsar's admin API, HTTP lookup and metrics."""

from keyshared.broker.http.admin import (
    brokers,
    figures,
    lookup,
    metrics,
    namespaces,
    peek,
    permissions,
    policies,
    schemas,
    subscriptions,
    tenants,
    topics,
)
from keyshared.broker.http.routes import Routes

routes = Routes()
for _area in (
    brokers,
    tenants,
    namespaces,
    permissions,
    policies,
    topics,
    subscriptions,
    peek,
    schemas,
    figures,
    lookup,
    metrics,
):
    routes.extend(_area.routes)
