"""What every stage of a compile is given, and what is counted while it runs."""
