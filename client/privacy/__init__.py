"""What a hospital enforces before anything leaves it."""
