"""Counting the work that launches. Knows nothing about GCG."""
