"""Checks what the ranks assume of each other's data, at the start of a pass.

`content` loads a few samples. `same_data` compares ranks that must hold the same, and `parts`
ranks that must not.
"""
