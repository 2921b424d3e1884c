"""Pulsar's admin API, HTTP lookup and metrics."""

from keyshared.broker.http.routes import Routes

routes = Routes()
