"""An output in S3: uploaded in parts, which become objects once all of them are whole."""
