"""heedful inside other frameworks. Each module needs the framework of its name."""
