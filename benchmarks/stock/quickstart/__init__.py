"""The baseline: what a competent user writes from Flower's PyTorch quickstart."""
