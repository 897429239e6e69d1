"""Which strategies need no more of the replies' arrays than their weighted mean."""

from flwr.serverapp import strategy as flower

# What sees the replies.
METHODS = (
    "start",
    "aggregate_train",
    "_check_and_log_replies",
    "_validate_uniform_weights",
    "_update_clip_norm_from_replies",
)
AVERAGING = (flower.FedAvg, flower.FedAvgM, flower.FedAdagrad, flower.FedAdam, flower.FedYogi)
WRAPPING = (flower.DifferentialPrivacyClientSideFixedClipping, flower.DifferentialPrivacyClientSideAdaptiveClipping)
KNOWN = {parent for kind in (*AVERAGING, *WRAPPING) for parent in kind.__mro__}


def weight_key(strategy: object) -> str | None:
    """The metric that it weights by, or None if it may need each node's own arrays.

    FedMedian is a subclass of FedAvg too. So every class that has a say in the aggregation must be a known one.
    """
    authors = [strategy, *(kind for kind in type(strategy).__mro__ if kind not in KNOWN)]
    if any(method in getattr(author, "__dict__", ()) for author in authors for method in METHODS):
        return None
    if isinstance(strategy, WRAPPING):
        return weight_key(strategy.strategy)
    return strategy.weighted_by_key if isinstance(strategy, flower.FedAvg) else None
