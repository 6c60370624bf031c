"""The user's function as a value: freezing it, its derivatives and series, and every look inside it."""
