"""Reads the user's loader as one process would.

`base` says what a source does. `indexed` does it for map-style data, with `array_batches` as its
fast path, and `streamed` for all else, with `recording`. `samplers` looks inside a loader, and
`counting` counts it. Their tools are `collating`, `copying`, `fingerprint`, `hidden_state`,
`numpy_state`, `padding`, `random_state` and `seeding`.
"""
