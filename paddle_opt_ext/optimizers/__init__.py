"""The public optimizers, and their base class. Start reading at base.py."""
