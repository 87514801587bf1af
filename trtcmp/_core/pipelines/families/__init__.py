"""One small file for each family, which defines FAMILY."""
