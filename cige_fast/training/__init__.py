"""What training loops share, and the training and fitting of tokenizers."""
