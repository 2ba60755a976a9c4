"""Validating a judge: a blinded sample of responses, their labels, and what those say about the verdicts."""
