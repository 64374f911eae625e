"""Steps and epochs over a real loader: accumulation windows, and the count of its batches."""
