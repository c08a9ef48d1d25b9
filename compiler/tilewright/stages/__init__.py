"""The passes, in a package for each stage of `pipeline`. No stage imports another."""
