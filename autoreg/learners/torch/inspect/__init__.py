"""What running a few rows through a network shows: how to call it, its layers and its loss."""
