"""The ways of dealing, a class each. `base` says what they must do.

They are `round_robin`, its variant `split_last`, `balanced` and `sharded`.
"""
