_target_: torch.optim.SGD
_partial_: true
lr: ???
momentum: 0.9
weight_decay: 0.0
fused: true
