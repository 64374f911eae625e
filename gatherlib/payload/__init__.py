"""Turns users' data into buffers, and many batches' buffers into one result. No communication."""
