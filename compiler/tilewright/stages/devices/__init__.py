"""The `devices` stage: where each operation runs."""
