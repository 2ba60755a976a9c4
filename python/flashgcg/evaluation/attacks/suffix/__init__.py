"""Attacks that search for a suffix."""
