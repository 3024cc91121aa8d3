"""The HTTP server: validate, submit, format."""
