"""File formats and file handling. Standard library only."""
