"""Loading transformers models, and calling their own forward pass."""
