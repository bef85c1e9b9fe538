"""`headrace chat` and `headrace batch`. Both are HTTP clients, of a server that runs already or of one of their own."""
