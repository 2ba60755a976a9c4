"""Holding each fast path against a slower one that is known to be right."""
