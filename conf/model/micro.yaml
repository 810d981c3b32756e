# About 230K parameters: for studies, where many short runs settle more than a few long ones.
name: micro
layers: 2
width: 64
context: 128
