"""Steps and epochs of a loader: `accumulation` yields each `window`, and `counting` plans."""
