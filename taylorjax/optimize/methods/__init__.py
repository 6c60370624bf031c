"""The methods: each minimises its own expansion of the loss, behind `protocol.Stepper`."""
