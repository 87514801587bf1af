"""Why a variant is inexact or slow, and whether a machine works."""
