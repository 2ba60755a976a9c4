"""What outlasts one run: suites that are kept apart, and regression cases."""
