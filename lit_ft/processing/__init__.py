"""What models and data both need to know of a model's inputs: its chat template, its images and protein tokens."""
