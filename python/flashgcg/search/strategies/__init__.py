"""How a step chooses the next suffix."""
