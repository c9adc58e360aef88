"""The Trainers of PaddleFormers and PaddleNLP, and what the suites bring of their own."""
