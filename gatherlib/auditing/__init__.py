"""`gatherlib audit`: what the loaders of an unchanged script have drawn.

`recording` watches each rank's loaders, `collecting` brings the records to rank 0, and `findings`
compares them.
"""
