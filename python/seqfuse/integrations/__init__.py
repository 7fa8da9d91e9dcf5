"""seqfuse inside other libraries. Importing one of these modules registers it with its library."""
