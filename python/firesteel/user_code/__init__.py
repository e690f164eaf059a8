"""The user's own code: what it adds to the compiler, its hash and its frames."""
