"""Every use of tinygrad, so that a new tinygrad breaks one place."""
