"""What the passes that quantize activations share."""
