class SafeTrainMixin:
    pass
