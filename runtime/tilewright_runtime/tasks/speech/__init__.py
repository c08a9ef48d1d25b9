"""Turns sound into text, with a model of Whisper's kind."""
