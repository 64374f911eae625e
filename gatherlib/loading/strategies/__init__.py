"""The ways of dealing, one class each: `round_robin`, `balanced` and `sharded`. See `base`."""
