"""From a source to an artifact: the options, the pipeline, and its use of the cache."""
