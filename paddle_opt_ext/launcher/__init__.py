"""Putting our optimizers in the place of Paddle's, in programs that are not edited."""
