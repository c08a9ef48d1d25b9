"""A folder of passes for each stage of `pipeline`. None imports another."""
