# About 24M parameters: for a GPU.
name: small
layers: 8
width: 512
context: 512
