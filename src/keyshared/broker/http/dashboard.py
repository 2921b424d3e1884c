"""The dashboard's page and its data."""

from keyshared.broker.http.routes import Routes

routes = Routes()
