"""Other people's pretrained models."""
