# @package _global_
child:
  published: 604
