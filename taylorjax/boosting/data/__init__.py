"""The rows of a fit: features, targets, bins, folds and shards."""
