"""Build, reshape and hold networks."""
