"""What is predicted. No code outside this package asks which disease it serves."""
