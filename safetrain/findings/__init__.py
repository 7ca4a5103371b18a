"""What can go wrong: codes, explanations, and their terminal and JSON forms. Imports no torch."""
