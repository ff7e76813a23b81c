"""The plots of a result. Each module computes its numbers apart from drawing them."""
