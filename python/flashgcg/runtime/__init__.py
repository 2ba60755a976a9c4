"""Loading models, choosing device and dtype, and checking the installation."""
