"""The worker pool: the shell that gives the dispatcher a clock, workers and a source."""
