"""Who does the training: this process, warm workers on its other cores, or a cluster."""
