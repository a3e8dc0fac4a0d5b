"""The LightningDataModules. A row goes through `io`, `encoding` and `sampling`, in that order."""
