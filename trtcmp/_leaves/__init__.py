"""Features that each read alone. The spine imports each of them in one module at most."""
