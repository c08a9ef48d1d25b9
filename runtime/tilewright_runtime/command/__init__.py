"""The command line, with the verbs that need no compiler. The tools add the rest."""
