"""What every operator needs between PyTorch and the native code."""
