"""Work that spans several fits or follows one: training on a sequence of tasks, and exporting a checkpoint."""
