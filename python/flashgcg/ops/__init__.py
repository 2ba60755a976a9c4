"""One method an operation, in a plain-torch reference and in faster back ends."""
