"""How many rows a goal needs: measure a learning curve, then extrapolate it."""
