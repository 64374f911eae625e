"""Deals a loader's batches across the ranks, and records what each rank got."""
