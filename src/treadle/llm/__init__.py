"""Language models: text, sequences and sampling, above a `Module` whose state is the cache."""
