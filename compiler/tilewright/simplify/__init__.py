"""The `simplify` stage: contractions take their operands as they lie in memory."""
