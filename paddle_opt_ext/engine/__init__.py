"""From parameters, groups and gradients to a step on a backend."""
