"""One client's connection, and the answer to each of its commands."""
