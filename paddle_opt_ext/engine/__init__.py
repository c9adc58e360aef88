"""From parameters, groups and gradients to a step on a backend. Start reading at step.py."""
