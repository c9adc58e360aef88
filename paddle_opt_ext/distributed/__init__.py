"""Running on Paddle's distributed engine: shards, sums across ranks, and wrappers."""
