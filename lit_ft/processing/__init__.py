"""What models and data share about a model's inputs: its chat template, its images and the protein vocabulary."""
