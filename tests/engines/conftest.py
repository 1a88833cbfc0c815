"""pytest puts this folder on the path, so that each engine's tests can import `models`."""
