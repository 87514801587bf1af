"""`trtcmp serve`: one variant behind OpenAI's image API."""
