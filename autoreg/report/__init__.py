"""Show results: in a terminal, as figures, as a page, and in optuna-dashboard."""
