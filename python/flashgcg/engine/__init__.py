"""Token ids in, losses out."""
