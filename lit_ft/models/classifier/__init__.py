"""Models with a score head in place of the vocabulary: classifiers, regressors and reward models."""
