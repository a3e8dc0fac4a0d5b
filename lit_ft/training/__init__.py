"""What a model adds to any `Trainer` for one run: callbacks that resume, log, save and export."""
