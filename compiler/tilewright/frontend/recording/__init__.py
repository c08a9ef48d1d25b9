"""Runs an exported graph on tensors without values, and records the resulting primitives as IR."""
