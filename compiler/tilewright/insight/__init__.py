"""Tools that say where a program spends its time, and where its answer goes wrong."""
