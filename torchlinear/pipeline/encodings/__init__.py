"""Encodings: each owns all that turns examples into one row of scores a token, and saves itself."""
