"""What a user can ask for: each command's options, the sampling arguments and the number formats."""
