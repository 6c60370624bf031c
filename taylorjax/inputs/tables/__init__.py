"""Tables and their columns, whatever holds them, and the order of their rows."""
