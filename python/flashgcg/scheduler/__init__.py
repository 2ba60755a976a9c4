"""Runs tasks in turns, so that their passes can run as one."""
