"""Drop-ins for other libraries' attention functions, on PyTorch tensors. See docs/migration.md."""
