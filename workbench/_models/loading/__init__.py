"""From a stored config to warmed instances: plan, complete, place, build and try them."""
