"""Text in, suffix out."""
