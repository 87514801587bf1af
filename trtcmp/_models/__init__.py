"""Finding, loading, driving and recording source models."""
