def fold_dequantization(unit, options):
    pass
