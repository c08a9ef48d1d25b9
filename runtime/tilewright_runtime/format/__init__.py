"""The .vmfb file, and the manifest that describes its program."""
