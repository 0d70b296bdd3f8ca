"""What a run learns from, and how wrong it is. `next_token.py` shows what an objective does."""
