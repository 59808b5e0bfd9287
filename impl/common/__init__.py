"""What every operator shares: how it is declared, checked and offered to CANN."""
