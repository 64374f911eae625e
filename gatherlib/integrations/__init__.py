"""Everything that knows another library, each in the module of that name.

They are `accelerate`, `deepspeed`, `lightning`, `torchmetrics` and `transformers`. `micro_batch`
and `patching` are tools that several share.
"""
