"""flashgcg in other tools, and its runs in their formats."""
