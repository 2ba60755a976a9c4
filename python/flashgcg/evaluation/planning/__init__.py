"""Pricing a campaign before it runs."""
