"""autoreg's own training loop for networks."""
