"""The rules, on torch alone. The mixin, `guard()` and the verbs are doors to them."""
