"""One module for each verb, and what they share: the options, the output and the report."""
