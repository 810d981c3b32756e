"""Files to documents: `file` unpacks them, `text` decodes them, and `formats` picks a reader."""
