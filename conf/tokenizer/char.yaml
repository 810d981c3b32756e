# One token a character, from both splits.
kind: char
