"""A hospital: the only package that opens a film."""
