"""What `optimize` and `flops` run once torch is loaded."""
