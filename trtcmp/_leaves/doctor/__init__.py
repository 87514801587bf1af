"""`trtcmp doctor`: whether this machine can build and run plans."""
