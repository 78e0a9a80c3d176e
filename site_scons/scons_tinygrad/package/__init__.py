"""Each module writes a compiled Program as one kind of artifact."""
