"""Saves and loads. docs/architecture.md tells both, and docs/checkpoints.md has the format."""
