"""Reads a transformers model into the blocks that the packed decoder runs."""
