"""The files that we read and write. Standard library only."""
