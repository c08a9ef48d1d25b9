"""Runs examples through a model, to learn the ranges of its activations."""
