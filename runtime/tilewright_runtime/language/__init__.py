"""How a language model's program is called: the layout of its cache, and its arguments."""
