"""The scikit-learn learner. Nothing here imports torch."""
