"""The kernel cache and the local cache of artifacts, and keeping both to a size."""
