# SCNN with ResNet-50 on CULane (pytorch-auto-drive), published for trainer.precision=16-mixed
defaults:
  - base
  - data: culane
  - optimizer: sgd
  - task: lanes
  - _self_

model:
  _target_: safetrain.recipes.culane.network.SCNNNetwork
  depths: ${if_demo:[1,1,1,1],[3,4,6,3]}
  channels: ${if_demo:32,128}

task:
  published_batch: ${if_demo:null,8}

data:
  batch_size: ${if_demo:4,8}
  image_size: ${if_demo:[96,400],[288,800]}

optimizer:
  lr: 0.08

trainer:
  max_steps: ${if_demo:400,-1}
