"""The backend behind `torch.compile(model, backend="tilewright")`."""
