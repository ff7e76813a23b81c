"""Understand a model: sweep one parameter, or compare regularisers."""
