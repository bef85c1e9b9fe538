"""The client of OpenAI-compatible servers, for `headrace chat`, `batch` and `bench`."""
