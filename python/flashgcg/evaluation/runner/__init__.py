"""Everything that sends a prompt or asks a judge.

This file imports nothing, since a worker sets its threads before torch loads.
"""
