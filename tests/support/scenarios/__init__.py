"""What the processes of tests/distributed do. The tests hold the oracles."""
