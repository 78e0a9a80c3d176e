"""A model's true outputs, and how far rounding moves them. Nothing here shares code with the compiler."""
