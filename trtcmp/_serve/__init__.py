"""One variant behind OpenAI's image API."""
