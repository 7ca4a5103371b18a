# 48 samples: 12 steps in an epoch on one rank, 6 on two
model: {_target_: toys.network, width: 16}
task:
  _target_: toys.ToyTask
  network: ${model}
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.05, momentum: 0.9}
  schedule: {_target_: toys.decay, _partial_: true}
  average_decay: 0.5
  channels_last: false
data:
  _target_: toys.ToyData
  root: null
  batch_size: 4
  eval_batch_size: 2
trainer:
  accelerator: cpu
  max_epochs: 3
  log_every_n_steps: 1
