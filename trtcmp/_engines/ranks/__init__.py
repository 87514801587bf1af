"""One sample on several ranks. Rank 0 runs the pipeline, and the others answer its engine calls."""
