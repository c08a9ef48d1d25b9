"""Contractions and attention on matrix units. `targets.matrix_units` describes the units."""
