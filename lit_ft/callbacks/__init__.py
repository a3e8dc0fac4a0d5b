"""The callbacks that users add to a run: EWC, LwF, drift, early stopping and predictions."""
