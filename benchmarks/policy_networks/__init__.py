"""Robot policies in PyTorch, at their real dimensions and with seeded weights. Only the modules here need torch."""
