"""The `linalg` stage: from the torch dialect to linalg on tensors."""
