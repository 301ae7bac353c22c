"""White-box attacks, which query the model's gradient."""
