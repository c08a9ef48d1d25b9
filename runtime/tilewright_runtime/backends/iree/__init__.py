"""Runs a program that has no native host code through IREE's runtime."""
