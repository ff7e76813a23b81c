"""PyTorch: a trace of the layers, the regularisers, capacity, and the one training step."""
