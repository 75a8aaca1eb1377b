"""A class for each kind of draft. `resolve` is the only code that tells them apart."""
