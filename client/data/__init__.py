"""From a hospital's folder to checked, cached films."""
