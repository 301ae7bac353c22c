"""Decision-based attacks, which see only the model's predicted label."""
