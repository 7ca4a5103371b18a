# @package _global_
child:
  published: 43
task:
  schedule:
    decay: steps
trainer:
  max_epochs: ${if_demo:-1,500}
