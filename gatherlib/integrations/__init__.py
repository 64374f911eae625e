"""Everything that knows another library: `accelerate`, `deepspeed` and `transformers`.

`micro_batch` serves the first two.
"""
