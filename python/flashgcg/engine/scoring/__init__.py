"""Losses, gradients and screens for the suffixes of one prompt."""
