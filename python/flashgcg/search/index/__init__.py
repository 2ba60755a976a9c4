"""Every token's keys and values, compressed, from which the fast strategy ranks all changes at once."""
