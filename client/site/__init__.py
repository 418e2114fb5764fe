"""A hospital's folder, read and checked."""
