"""Follows each request's data through the model's operators, to see whether requests mix.

Trial values cannot show that a model keeps requests apart, as it may mix them only on other values.
What its operators do does not depend on the values. So the model runs once on a batch, and every
element of every tensor is labelled with its owner: the request that it was computed from.

    owners      the labels, and where they are kept
    operators   the owners of an operator's result, from those of its arguments
    watcher     applies those rules during a pass, or only records which operators it calls
    escapes     notices work that goes to other threads, or to extensions
    onnx        the same check for an ONNX graph, whose operators torch does not see
    check       the verdict
    location    the line of the user's code to blame
"""
