"""What users hand over, read and checked: options, theta, bounds, arguments, tables and devices."""
