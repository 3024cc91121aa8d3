"""Loading, and the public Model."""
