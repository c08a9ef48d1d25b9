"""Matchers and builders for what kernels are made of: contractions, attention, views and so on."""
