"""The forms in which weights are stored, and who reads each weight."""
