"""`evaluate` and `evaluate_suite`: from Python objects to a result, through the pipelines of `api`."""
