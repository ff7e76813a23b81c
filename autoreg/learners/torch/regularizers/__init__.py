"""Regularisers for networks."""
