"""Load balancing over engines: the HTTP router (`headrace route`) and the data-parallel controller (--dp)."""
