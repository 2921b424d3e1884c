"""Why a key is not moving.

`live` gathers the facts inside our broker, `inferred` gathers them from Pulsar's stats, and `words`
turns either into an answer. The last two, with `facts`, work without the broker extra.
"""
