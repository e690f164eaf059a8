"""Every use of a private torch API, and every difference between torch versions, by topic."""
