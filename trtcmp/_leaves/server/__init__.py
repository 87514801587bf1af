"""`trtcmp serve`: one variant behind OpenAI's image or video API."""
