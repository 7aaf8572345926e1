"""Static word vectors: reading them, and finding the rows of a table that make up each word. No torch."""
