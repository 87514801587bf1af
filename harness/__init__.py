"""What the tests and the benchmarks share to drive trtcmp: builds, servers, ranks and a browser."""
