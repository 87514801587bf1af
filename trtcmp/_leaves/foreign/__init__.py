"""Graphs and plans that other tools built, as variants of a bundle. Start reading at building.py."""
