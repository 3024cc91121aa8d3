"""Each kind of output file as bytes that can be appended to, a window of rows at a time."""
