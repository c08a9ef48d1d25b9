"""`torch.compile(model, backend="tilewright")`."""
