# A small MCCL that trains on the synthetic demo ratings in seconds. `make demo` uses it.
extends: mccl
model:
  width: 16
sampling:
  passes: 2
training:
  epochs: 6
