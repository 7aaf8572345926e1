"""Label codes: they turn the user's labels into a model's states and back, and say which state may follow which."""
