"""Plans, and the backends that run them. Importing this package compiles nothing and probes no device."""
