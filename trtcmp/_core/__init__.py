"""Libraries that the spine calls. None of them imports the spine's build, runtime or compare."""
