"""Shows results and runs nothing."""
