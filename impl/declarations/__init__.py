"""Every operator's declaration. A module here has the name of its operators' folder in tbe_ops/operators/."""
