"""The contract between packages: the plain data types and protocols that they share."""
