"""Dense prefill: attention with keys and values for each head."""
