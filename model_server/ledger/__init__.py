"""API keys, their query budgets, and the signed hash chain of their charges."""
