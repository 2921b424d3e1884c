"""Pulsar's protocol as bytes: frames, commands, entries and batches."""
