"""What torch's wrappers add to the name of a tensor."""

import re

# torch.compile, FSDP and activation checkpointing put these at any level of a name.
WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(fsdp|checkpoint)_wrapped_module|fpw_module)\.")
