"""The model file and the typed records in it. Nothing here imports torch."""
