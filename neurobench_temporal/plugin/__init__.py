"""Components, their options, the pluggy hooks and the registry that finds them."""
