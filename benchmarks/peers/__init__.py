"""Baselines from other libraries, the peers. They run in their own virtual environment, `.peers`."""
