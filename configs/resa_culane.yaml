# RESA with ResNet-50 on CULane (pytorch-auto-drive), published for trainer.devices=4
defaults:
  - base
  - data: culane
  - optimizer: sgd
  - task: lanes
  - _self_

model:
  _target_: safetrain.recipes.culane.network.RESANetwork
  depths: ${if_demo:[1,1,1],[3,4,6]}

task:
  published_batch: ${if_demo:null,20}

data:
  batch_size: ${if_demo:4,5}

optimizer:
  lr: 0.06

trainer:
  max_steps: ${if_demo:300,-1}
