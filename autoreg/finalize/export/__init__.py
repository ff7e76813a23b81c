"""One file from raw rows to labels, which runs without autoreg."""
