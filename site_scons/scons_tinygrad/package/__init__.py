"""Each module writes a Program as one kind of artifact."""
