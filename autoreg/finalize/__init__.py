"""From the finalists of a search to the model that is returned."""
