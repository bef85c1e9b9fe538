"""`headrace bench`: standard workloads, run in this process or against any OpenAI-compatible server."""
