"""What the rest of gemmsmith knows of an operator."""
