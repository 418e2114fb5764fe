"""What is known of a model beside its weights. None of it needs PyTorch."""
