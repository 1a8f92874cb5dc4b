"""Storage of profiles, models and service state in SQLite or PostgreSQL. All SQL is in this package."""
