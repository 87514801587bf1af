"""The one ranking of quantized layers, which `compare --layers` and `tune` share."""
