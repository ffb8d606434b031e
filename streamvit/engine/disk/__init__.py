"""An output on a disk: made in a hidden folder, and renamed once it is whole."""
