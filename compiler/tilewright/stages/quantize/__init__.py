"""The stage that gives each layer a quantization scheme, and writes it into the IR."""
