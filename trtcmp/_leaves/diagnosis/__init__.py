"""`compare --layers`: which layers cause a variant's error, and how that error grows over the steps."""
