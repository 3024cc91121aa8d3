"""What `pentode bench` runs: cases, their timing and checks, and the machine's limits."""
