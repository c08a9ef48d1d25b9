"""Runs an exported graph on tensors without values, and records the primitives that it comes to."""
