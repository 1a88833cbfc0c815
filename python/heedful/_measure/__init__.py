"""Measuring speed and accuracy, for the command `heedful`."""
