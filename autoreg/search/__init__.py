"""The search: its space, schedule, samplers, storage and workers. Optuna lives here."""
