"""Long runs that CI has no time for: `make soak`. A failure prints the seed that replays it."""
