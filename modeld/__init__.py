"""The robot side: the cameras, the constants of the models, and the frame loop."""
