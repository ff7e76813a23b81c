"""Where Optuna studies are kept, and how one job at a time holds each."""
