"""One sample on several ranks. Rank 0 runs the pipeline, and the other ranks answer its engine calls."""
