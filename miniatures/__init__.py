"""Small models for the tests and the benchmarks. Those with random weights say nothing about quality."""
