"""The estimators. Their settings import without PyTorch, so that a bad config is refused at once."""
