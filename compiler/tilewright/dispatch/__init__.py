"""The `dispatch` stage: each product and its epilogue become one function."""
