"""Paddle's private API, and its differences from version to version."""
