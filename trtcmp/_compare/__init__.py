"""Running a bundle's variants on the same samples, for the judge."""
