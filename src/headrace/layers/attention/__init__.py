"""The layers that own a cache: attention, MLA and Gated DeltaNet."""
