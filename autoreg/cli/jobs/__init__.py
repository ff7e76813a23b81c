"""Scheduled jobs: the job file, its history, and which run's model is served."""
