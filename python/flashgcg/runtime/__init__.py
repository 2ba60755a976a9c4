"""Models on devices: loading them, choosing device and dtype, and checking the installation."""
