"""Newton boosting: the second-order expansion of the loss, with a tree as the step."""
