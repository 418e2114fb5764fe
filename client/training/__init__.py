"""Fine-tuning on a hospital's films."""
