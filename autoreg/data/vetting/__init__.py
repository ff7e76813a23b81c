"""Whether tonight's data can be trusted: what it is like, and how that differs from data that was."""
