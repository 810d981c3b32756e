# About 1M parameters: minutes on a laptop's CPU.
name: tiny
layers: 4
width: 128
context: 128
