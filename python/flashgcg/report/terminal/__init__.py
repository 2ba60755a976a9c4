"""Results on standard output; progress and notes on standard error."""
