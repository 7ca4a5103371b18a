_target_: timm.optim.RMSpropTF
_partial_: true
lr: ???
alpha: 0.9
momentum: 0.9
eps: 1e-3
weight_decay: 0.0
