"""What every other part builds on: errors, formats, chips, declarations and the binding of a call."""
