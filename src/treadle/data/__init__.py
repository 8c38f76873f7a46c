"""A run's inputs and outputs as people have them: in files, as text, or made up."""
