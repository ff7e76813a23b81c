"""Write a result to a folder, and read it back without running code from there."""
