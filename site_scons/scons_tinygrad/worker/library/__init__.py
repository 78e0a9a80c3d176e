"""The phases that only a library's job has."""
