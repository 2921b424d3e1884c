"""The HTTP port: Pulsar's admin API and metrics, `why`, and the dashboard."""
