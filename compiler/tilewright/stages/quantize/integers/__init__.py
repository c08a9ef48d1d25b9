"""What the schemes that multiply bytes share: their parameters, and the IR that they build."""
