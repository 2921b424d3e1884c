"""A single-node broker that speaks Pulsar's binary protocol: a shell over the dispatcher."""
