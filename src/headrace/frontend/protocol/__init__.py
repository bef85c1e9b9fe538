"""The request and response types that HTTP routes and `Engine` share."""
