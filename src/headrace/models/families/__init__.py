"""One file for each family, or for a few that are close. Every file here is imported."""
