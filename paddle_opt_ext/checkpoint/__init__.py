"""Saving and loading. docs/checkpoints.md describes the format.

A save is save.py. A load is load.py, which reads, matches, checks and converts everything before
it changes the optimizer. For sharded checkpoints they are sharded.py and sharded_load.py.
"""
