"""The packed decoder: a pass through the layers, forward and back."""
