"""Each folder turns a Graph into a Program for one kind of device."""
