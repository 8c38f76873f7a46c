"""What is shown of an artifact and of a run."""
