# Tiny Shakespeare, 1.1 MB, downloaded once.
name: shakespeare
