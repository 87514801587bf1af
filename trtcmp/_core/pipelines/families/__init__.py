"""The model families. Each module defines one `Family`, under the name FAMILY."""
