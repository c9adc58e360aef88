"""What an optimizer keeps: parameters, groups, options and state tensors."""
