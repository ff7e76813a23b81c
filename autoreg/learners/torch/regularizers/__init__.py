"""Regularisers for networks. To add one, subclass `Regularizer` in a new file and list it in `registry`."""
