"""Other people's training code."""
