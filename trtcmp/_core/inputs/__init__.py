"""Reading users' prompt, text, image and video files."""
