"""SGLang's native and admin routes."""
