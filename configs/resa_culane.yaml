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
  channels: ${if_demo:48,128}
  alpha: ${if_demo:0.1,2.0}  # the messages' weight

task:
  published_batch: ${if_demo:null,20}
  background_weight: ${if_demo:0.1,0.4}
  existence_weight: ${if_demo:0.05,0.1}

data:
  batch_size: ${if_demo:4,5}
  image_size: ${if_demo:[64,192],[288,800]}

optimizer:
  lr: ${if_demo:0.6,0.06}

trainer:
  max_steps: ${if_demo:400,-1}
