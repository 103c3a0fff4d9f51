# The most accurate preset: a blend whose weights are fitted on the validation split.
model:
  name: blend
  members:  # member name: its config
    mccl: mccl
    deep-mmmf: deep-mmmf
    bpmf: bpmf
