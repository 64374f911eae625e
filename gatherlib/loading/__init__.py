"""Deals a loader's batches across the ranks.

`prepare` returns a `loader`. For each pass, `start` has one of the `strategies` deal the batches of
one of the `sources`, `drawing` draws them ahead, `checks` compares them, and `reader` hands them
out. `resume` takes up a pass that was interrupted.
"""
