"""From a source model to a bundle: calibrate, export, quantize, check, compile."""
