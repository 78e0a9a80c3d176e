"""What the back ends that write C have in common."""
