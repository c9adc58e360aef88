"""What stands behind the methods of optimizer.py: construction, Paddle's hooks, and saving."""
