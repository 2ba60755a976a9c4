"""Generating replies, many in a pass."""
