"""What serves a training loop beside the optimizer."""
