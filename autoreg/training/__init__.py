"""Train runs: early stopping, and the executors that share out the work."""
