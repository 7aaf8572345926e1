"""Neural networks that turn words into vectors. They know nothing of labels, heads or files."""
