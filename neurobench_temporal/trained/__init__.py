"""Using the network of a stored run: on new inputs, under observation, or in other tools."""
