"""Prediction, from the user's input to the answer. Nothing here imports torch."""
