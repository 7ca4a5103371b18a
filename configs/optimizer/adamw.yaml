_target_: torch.optim.AdamW
_partial_: true
lr: ???
weight_decay: 0.0
fused: true
