"""Tables: read one from a file, and turn its columns into numbers."""
