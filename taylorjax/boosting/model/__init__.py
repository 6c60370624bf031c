"""The trained forest: prediction, storage, export and explanation."""
