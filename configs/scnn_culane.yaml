# SCNN with ResNet-50 on CULane (pytorch-auto-drive)
defaults:
  - base
  - data: culane
  - optimizer: sgd
  - task: lanes
  - _self_

model:
  _target_: safetrain.recipes.culane.network.SCNNNetwork
  depths: ${if_demo:[1,1,1,1],[3,4,6,3]}

task:
  published_batch: ${if_demo:null,8}

data:
  batch_size: ${if_demo:4,8}

optimizer:
  lr: 0.08

trainer:
  max_steps: ${if_demo:300,-1}
  precision: ${if_demo:32-true,16-mixed}
