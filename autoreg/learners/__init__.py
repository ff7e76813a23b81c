"""Learners train one kind of model. Everything above this package is blind to torch and scikit-learn."""
