"""From sound to text, with a model of Whisper's kind."""
