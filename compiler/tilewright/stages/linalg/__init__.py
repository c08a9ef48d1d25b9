"""The `linalg` stage: from the frontend's primitives to linalg on tensors."""
