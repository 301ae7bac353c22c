"""Score-based attacks, which see the model's logits but no gradient."""
