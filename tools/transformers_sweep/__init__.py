"""Compares "heedful" with "eager" on every architecture of the installed transformers that can be built tiny."""
