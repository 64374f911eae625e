"""Thin layers between gatherlib and other libraries. Each needs the extra of its name."""
